"""What the user asks for: qconfigs, their mapping, and custom configs."""
