"""The layers of a converted model, which call the native ops."""
