"""Wrapper subclasses: `__torch_dispatch__` with the flatten protocol.

Torch traces these itself, by running their code on fake tensors. We mend how it treats their metadata and methods.
"""
