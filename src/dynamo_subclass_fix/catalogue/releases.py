"""The torch releases that the patches were run on."""

#: Raise this when a new release passes the matrix.
UP_TO_NEWEST_TORCH = "<2.17"
TRACEABLE_TORCH = f">=2.4,{UP_TO_NEWEST_TORCH}"
