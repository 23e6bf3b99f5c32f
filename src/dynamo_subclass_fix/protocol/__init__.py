"""`TraceableTensor`: a base class for wrapper subclasses that compile. It works with the patches on or off."""

from dynamo_subclass_fix.compat.wrapper_protocol import require_flatten_protocol

require_flatten_protocol("TraceableTensor")

from dynamo_subclass_fix.protocol.traceable import TraceableTensor  # noqa: E402

__all__ = ["TraceableTensor"]
