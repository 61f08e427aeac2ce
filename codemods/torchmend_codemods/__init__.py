"""Migrate legacy PyTorch source code."""
