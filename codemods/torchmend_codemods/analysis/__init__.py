"""Facts about source code. Nothing here reports or edits."""
