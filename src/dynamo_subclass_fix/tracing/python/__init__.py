"""Python's own rules for attributes, operators, built-ins and copying, applied to our trackers."""
