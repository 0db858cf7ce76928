"""What the user asks for, and how it resolves for each node."""
