"""From a model and an example to graphs that are known to do what the model does."""
