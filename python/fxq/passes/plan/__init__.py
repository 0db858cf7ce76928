"""Decides what is quantized and how, and writes that down as plans and a weight table."""
