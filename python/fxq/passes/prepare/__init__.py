"""Applies a plan for calibration or training: folds norms, and inserts observers."""
