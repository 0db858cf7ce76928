"""Passes that lessen the error of rounding, and the tools that show where it remains."""
