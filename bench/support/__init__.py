"""Models, data, peers and timing, which the benchmarks share."""
