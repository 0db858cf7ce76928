"""The tracer, which runs the example alongside and breaks the graph where it must."""
