"""`TraceableTensor`: a base class for wrapper subclasses that compile. It works with the patches on or off."""

from dynamo_subclass_fix.torch_api.release import require_release

require_release("TraceableTensor", 2, 4)

from dynamo_subclass_fix.protocol.conversion import convert_weights  # noqa: E402
from dynamo_subclass_fix.protocol.traceable import TraceableTensor  # noqa: E402

__all__ = ["TraceableTensor", "convert_weights"]
