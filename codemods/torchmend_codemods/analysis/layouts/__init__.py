"""Shapes, dtypes, devices and strides."""
