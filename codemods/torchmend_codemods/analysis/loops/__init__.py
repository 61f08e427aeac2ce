"""Placeholder loops."""
