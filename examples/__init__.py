"""Runnable examples, as in `python -m examples.demo`."""
