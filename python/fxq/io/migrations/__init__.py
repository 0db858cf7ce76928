"""Opens what earlier releases stored. No other code knows their names or their layouts."""
