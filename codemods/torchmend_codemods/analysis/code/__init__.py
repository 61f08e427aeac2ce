"""Syntax trees, scopes and imports, for one file and for the project."""
