"""What fxq does under torch.distributed."""
