"""Calibration data: the forms it comes in, its padding, and the samples drawn from it."""
