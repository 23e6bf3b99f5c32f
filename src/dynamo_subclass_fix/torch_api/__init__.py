"""Torch's internals behind names that hold on every release, for several packages to share. It defines no patch."""
