"""Operations that raise. Run eagerly they raise their own error, at their own place, where the program may catch it."""

from __future__ import annotations

import dis
from collections.abc import Callable

from torch._dynamo.exc import TorchRuntimeError
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.torch_api.frames import frames_of, has_except_clause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.classes import wrapper_class_of
from dynamo_subclass_fix.tracing.dispatch.custom_operators import kernels_of, name_of
from dynamo_subclass_fix.tracing.state import has_met_a_subclass

# Programs try these and fall back, as they raise for a matrix that is singular, or for bad probabilities.
_FAIL_FOR_SOME_VALUES = {"cholesky", "inv", "inverse", "pinv", "solve", "lu_factor", "multinomial"}
_FAIL_FOR_SOME_VALUES |= {"eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals"}


def fake_result(original: Callable[..., object], node: Node, tx: Translator, *args: object, **kwargs: object) -> object:
    """Wraps Dynamo's `get_fake_value`. A graph with a subclass may be longer than torch alone would have made it."""
    if not has_met_a_subclass(tx.output) or is_fullgraph(tx) or tx.output.export:
        return original(node, tx, *args, **kwargs)
    name = getattr(node.target, "__name__", node.target)
    if may_raise_when_run(node.target) and _may_be_caught(tx):
        break_graph(Cause.CAUGHT_ERROR, f"`{name}` is called under `except`, which could not catch the graph's error")
    try:
        return original(node, tx, *args, **kwargs)
    except TorchRuntimeError as error:
        if wrapper_class_of(node) is not None:  # It may well work in eager.
            raise
        break_graph(Cause.FAILS_IN_EAGER, f"`{name}` fails: {error.__cause__ or error.__context__ or error}")


def _may_be_caught(tx: Translator) -> bool:
    """An override is compiled on its own when its caller has broken the graph, perhaps for this very reason."""
    is_override = tx.output.root_tx.f_code.co_name == "__torch_function__"
    return is_override or any(map(has_except_clause, frames_of(tx.output.current_tx)))


def may_raise_when_run(target: object) -> bool:
    if isinstance(target, (OpOverload, OpOverloadPacket)) and (kernels := kernels_of(name_of(target))):
        return any(step.opname == "RAISE_VARARGS" for step in dis.get_instructions(kernels[0]))
    return str(getattr(target, "__name__", target)).partition(".")[0].removeprefix("linalg_") in _FAIL_FOR_SOME_VALUES
