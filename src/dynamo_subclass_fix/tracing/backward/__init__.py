"""The backward pass is traced with the forward one, but must behave as if it ran when `backward()` is called."""
