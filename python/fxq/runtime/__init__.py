"""What runs a model: the graph module, its state, its guards and its executor."""
