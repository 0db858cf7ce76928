"""What a quantized model does: its summary, its error by layer, and autotune."""
