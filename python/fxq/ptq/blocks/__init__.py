"""Runs a model a block at a time, so that memory follows the largest block."""
