"""The calls under torch.compile."""
