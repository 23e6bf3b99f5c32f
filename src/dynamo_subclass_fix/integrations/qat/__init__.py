"""Quantisation-aware training with `torch.ao.quantization`."""
