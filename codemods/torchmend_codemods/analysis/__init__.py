"""Facts about a project, computed on demand. docs/architecture.md gives the order to read in."""
