"""Applies a plan and its calibration: rounds weights, and lowers to int8 or to QDQ."""
