"""A wrapper's own code runs once, while compiling. This finds what it reads, to guard that, and what it writes."""
