"""What a backend can do, as data."""
