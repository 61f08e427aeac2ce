"""Placeholders: blank tensors that a loop fills one *slot* at a time."""
