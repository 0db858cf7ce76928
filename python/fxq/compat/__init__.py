"""Translates torch.ao's objects, without importing torch.ao."""
