"""Helpers that rules share to turn facts into edits and findings."""
