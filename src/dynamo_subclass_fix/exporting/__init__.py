"""`torch.export` for models with subclass weights. The programs hold plain tensors and torch's own operators alone."""
