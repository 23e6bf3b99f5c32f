"""The releases that the patches support, as version specifiers for their declarations."""

#: Raise this when a new release passes the matrix.
UP_TO_NEWEST_TORCH = "<2.17"
TRACEABLE_TORCH = f">=2.4,{UP_TO_NEWEST_TORCH}"
TORCH_FROM_2_1 = f">=2.1,{UP_TO_NEWEST_TORCH}"
