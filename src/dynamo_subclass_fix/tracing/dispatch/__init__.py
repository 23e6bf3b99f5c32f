"""Calls of torch's functions: which override answers, and what goes into the graph when none does."""
