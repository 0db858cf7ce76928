"""Models as transformers keeps them: in a folder, or under a name on the hub."""
