"""Evidence from running the user's code."""
