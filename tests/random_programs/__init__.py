"""Random subclasses and programs over them, and the comparison of compiled with eager. See tools/fuzz.py."""
