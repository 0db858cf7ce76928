"""Converted models as files: fxq's own format, and ONNX."""
