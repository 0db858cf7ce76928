"""Benchmarks on real data, which `--data` names."""
