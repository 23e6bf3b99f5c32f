"""What a patch is: its gate, its application, its undoing and its status. Knows nothing about tensors."""
