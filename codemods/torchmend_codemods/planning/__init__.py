"""What the rules share: obstacles, the edits for reads and blocks, and building findings."""
