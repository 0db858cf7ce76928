"""The format that vLLM and SGLang serve. Its own library packs tensors and writes configs."""
