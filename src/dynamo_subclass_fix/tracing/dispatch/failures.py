"""Operations that raise. Run eagerly they raise their own error, at their own place, where the program may catch it."""

from __future__ import annotations

import contextlib
import dis
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.torch_api.frames import frames_of, has_except_clause
from dynamo_subclass_fix.torch_api.memory import assigns_data
from dynamo_subclass_fix.torch_api.operators import active_autocasts
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.targets import bare_name, is_in_place, is_product, is_writing, targets_of
from dynamo_subclass_fix.torch_api.tensors import counting_the_write, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.backward.autocast import is_autocast_turned_off, trace_again_with_autocast
from dynamo_subclass_fix.tracing.boundary.aliases import is_custom_operator
from dynamo_subclass_fix.tracing.classes import wrapper_class_of
from dynamo_subclass_fix.tracing.dispatch.custom_operators import kernels_of, name_of
from dynamo_subclass_fix.tracing.dispatch.writes import note_step, note_write, refuse_writing_over_itself
from dynamo_subclass_fix.tracing.state import has_met_a_subclass, is_ours_by_the_end

# Programs try these and fall back, as they raise for a matrix that is singular, or for bad probabilities.
_FAIL_FOR_SOME_VALUES = {"cholesky", "inv", "inverse", "pinv", "solve", "lu_factor", "multinomial"}
_FAIL_FOR_SOME_VALUES |= {"eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals"}
_FAIL_FOR_SOME_INDICES = {"embedding", "embedding_bag", "gather", "take", "take_along_dim", "one_hot"}
_FAIL_FOR_SOME_INDICES |= {"cross_entropy", "nll_loss", "binary_cross_entropy"}
_SUBTRACTIONS = ("sub", "isub", "rsub", "subtract")
_NO_WRITES_TO_VALUES = ("requires_grad_", "detach_", "share_memory_")
_ERRORS_OF_A_KERNEL = ("IndexError", "LookupError", "RuntimeError", "Exception", "BaseException")


def fake_result(original: Callable[..., object], node: Node, tx: Translator, *args: object, **kwargs: object) -> object:
    """Wraps Dynamo's `get_fake_value`. A graph with a subclass may be longer than torch alone would have made it."""
    is_fallible = may_raise_when_run(node.target) and not (is_fullgraph(tx) or tx.output.export)
    if is_fallible and _may_be_caught(tx) and is_ours_by_the_end(tx, fake_result):
        _refuse_under_except(node)
    if not has_met_a_subclass(tx.output) or tx.output.export:
        return original(node, tx, *args, **kwargs)
    if is_autocast_turned_off(tx) and _mixes_dtypes(node):
        trace_again_with_autocast(tx)
    with contextlib.ExitStack() as counting:
        note_step(tx, node)
        if _is_torchs_write(node):
            for target in targets_of(node):
                note_write(tx, target)
            refuse_writing_over_itself(tx, node)
            # The `_foreach_` functions count no write to a fake.
            listed: Any = node.args[0] if node.args and isinstance(node.args[0], (list, tuple)) else ()
            for target in listed:
                counting.enter_context(counting_the_write(target))
        return _result_or_break(original, node, tx, *args, **kwargs)


def _result_or_break(
    original: Callable[..., object], node: Node, tx: Translator, *args: object, **kwargs: object
) -> object:
    name = getattr(node.target, "__name__", node.target)
    if str(name).strip("_") in _SUBTRACTIONS and _is_native(node) and _has_a_boolean(node):  # Fakes accept it.
        break_graph(Cause.FAILS_IN_EAGER, "a subtraction has a boolean operand")
    if not is_fullgraph(tx) and (_checks_indices(node) or _mixes_dtypes(node)) and expects_an_error(tx):
        _refuse_under_except(node)
    try:
        return original(node, tx, *args, **kwargs)
    except TorchRuntimeError as error:
        if is_autocast_turned_off(tx):
            trace_again_with_autocast(tx)
        if is_fullgraph(tx) or wrapper_class_of(node) is not None:  # A wrapper may well work in eager.
            raise
        break_graph(Cause.FAILS_IN_EAGER, f"`{name}` fails: {error.__cause__ or error.__context__ or error}")


def _refuse_under_except(node: Node) -> None:
    name = getattr(node.target, "__name__", node.target)
    break_graph(Cause.CAUGHT_ERROR, f"`{name}` is called under `except`, which could not catch the graph's error")


def _is_torchs_write(node: Node) -> bool:
    """A Python function or a custom operator may turn autograd off, and a batch norm writes past it."""
    if not is_writing(node) or node.target in _NO_WRITES_TO_VALUES or assigns_data(node):
        return False
    return _is_native(node) and (is_in_place(node) or "out" in node.kwargs)


def _is_native(node: Node) -> bool:
    return not (isinstance(node.target, types.FunctionType) or is_custom_operator(node.target))


def _has_a_boolean(node: Node) -> bool:
    fakes = tensors_of(*node.all_input_nodes)
    has_truth_value = any(type(operand) is bool for operand in node.args[:2])
    return bool(fakes) and (has_truth_value or any(fake.dtype is torch.bool for fake in fakes))


def _may_be_caught(tx: Translator) -> bool:
    """An override is compiled on its own when its caller has broken the graph, perhaps for this very reason."""
    is_override = tx.output.root_tx.f_code.co_name == "__torch_function__"
    return is_override or any(map(_catches, frames_of(tx.output.current_tx)))


def _catches(frame: Translator) -> bool:
    return has_except_clause(frame) or ("suppress" in frame.f_code.co_names and bool(frame.block_stack))


def _mixes_dtypes(node: Node) -> bool:
    """Code for quantised weights tries a product first, and converts if that fails. Fakes accept any dtypes."""
    if not is_product(node) and not bare_name(node).endswith("_norm"):
        return False
    fakes = tensors_of(*node.all_input_nodes)
    autocasts = dict(active_autocasts())
    is_cast = all(fake.is_floating_point() and fake.device.type in autocasts for fake in fakes)
    return len({fake.dtype for fake in fakes}) > 1 and not is_cast


def _checks_indices(node: Node) -> bool:
    name = bare_name(node)
    if name in ("getitem", "setitem"):
        return bool(tensors_of(*node.all_input_nodes[1:]))
    return name in _FAIL_FOR_SOME_INDICES or name.startswith(("index_", "scatter"))


def expects_an_error(tx: Translator) -> bool:
    """Every model has such operations, and libraries call models under handlers that are meant for other errors."""

    def expects(frame: Translator) -> bool:
        errors = {name for name in frame.f_code.co_names if name.endswith(("Error", "Exception"))}
        is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")
        return not is_torchs and (not errors or not errors.isdisjoint(_ERRORS_OF_A_KERNEL)) and _catches(frame)

    return any(map(expects, frames_of(tx.output.current_tx)))


def may_raise_when_run(target: object) -> bool:
    if isinstance(target, (OpOverload, OpOverloadPacket)) and (kernels := kernels_of(name_of(target))):
        return any(step.opname == "RAISE_VARARGS" for step in dis.get_instructions(kernels[0]))
    return str(getattr(target, "__name__", target)).partition(".")[0].removeprefix("linalg_") in _FAIL_FOR_SOME_VALUES
