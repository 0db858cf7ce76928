"""Post-training quantization: calibration, choosing modes, and the accuracy techniques."""
