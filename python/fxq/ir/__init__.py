"""What fxq knows of a graph: its ops, their metadata, the plan and the weight table."""
