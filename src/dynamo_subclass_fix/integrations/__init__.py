"""Patches to particular libraries, one module or package for each thing patched."""
