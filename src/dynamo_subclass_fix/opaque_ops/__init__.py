"""A function that uses raw pointers becomes one operator. Nothing here depends on a patch.

A compiled call goes through three stages:

1. `record` is traced by Dynamo. It calls `like`, and takes arguments and results apart into descriptions.
2. `graph_call` is a node of Dynamo's graph. It splits descriptions into `skeleton`s and tensors, and adds autograd.
3. `operator` is a node of the backend's graph. At run time it restores the `layout` and calls the function.
"""

from dynamo_subclass_fix.torch_api.release import require_release

require_release("opaque", 2, 1)

from dynamo_subclass_fix.opaque_ops.decorator import opaque  # noqa: E402

__all__ = ["opaque"]
