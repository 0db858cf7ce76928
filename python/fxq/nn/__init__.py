"""Layers: quantized ones, those that simulate them in training, and adapted float ones."""
