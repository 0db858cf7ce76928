"""Reads torch.ao's objects and serves its older entry point, without importing torch.ao."""
