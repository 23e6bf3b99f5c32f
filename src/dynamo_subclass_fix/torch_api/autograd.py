"""The state of autograd, and the functions that AOTAutograd makes."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.release import RELEASE

Result = TypeVar("Result")
_autograd: Any = torch._C._autograd
#: Whether a graph with a backward pass is given detached aliases of the inputs that do not require grad.
DETACHES_FROZEN_INPUTS = RELEASE < (2, 5)
#: Whether autograd counts one more write to such an input, once the graph has saved its tensors.
MARKS_WRITTEN_INPUTS_DIRTY = RELEASE < (2, 5)


def is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    flags = ("compiled_autograd_enabled", "in_compiled_autograd_region")
    return getattr(torch._dynamo.config, "compiled_autograd", False) or any(getattr(module, f, False) for f in flags)


def has_saved_tensor_hooks() -> bool:
    if RELEASE >= (2, 8):
        return _autograd._top_saved_tensors_default_hooks(True) is not None
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:  # Older releases tell only by refusing to disable hooks that are set.
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False


class _PushedHooks(threading.local):
    def __init__(self) -> None:
        self.pairs: list[tuple[object, object]] = []


_pushed = _PushedHooks()


def push_hooks(original: Callable[..., None], pack: object, unpack: object) -> None:
    """Releases before 2.8 do not show the hooks on saved tensors, so this and `pop_hooks` keep a record of them."""
    original(pack, unpack)
    _pushed.pairs.append((pack, unpack))


def pop_hooks(original: Callable[[], None]) -> None:
    original()
    del _pushed.pairs[-1:]


def saved_tensor_hooks() -> tuple[object, ...]:
    """The two that are in force, if any. On old releases they are None if they were set unrecorded."""
    if RELEASE >= (2, 8):
        return _autograd._top_saved_tensors_default_hooks(True) or ()
    if _pushed.pairs:
        return _pushed.pairs[-1]
    return (None, None) if has_saved_tensor_hooks() else ()


def compile_finding_functions(compile: Callable[[], Result]) -> tuple[Result, list[type]]:
    """The backend's result, and each `autograd.Function` that AOTAutograd has made for this graph alone."""
    known = set(torch.autograd.Function.__subclasses__())
    compiled = compile()
    made = set(torch.autograd.Function.__subclasses__()) - known
    return compiled, [function for function in made if function.__name__ == "CompiledFunction"]


def without_autograd_cache() -> Any:
    """A context in which AOTAutograd keeps off the disk. Inductor's own cache, keyed on the final graph, stays on."""
    config: Any = torch._functorch.config
    switches = ("enable_autograd_cache", "enable_remote_autograd_cache")
    return config.patch({name: False for name in switches if hasattr(config, name)})


def keeps_graph() -> bool:
    """Whether the backward pass that is running may be repeated. Torch 2.4 does not tell."""
    return RELEASE < (2, 5) or _autograd._get_current_graph_task_keep_graph()


@never_a_root_frame
def forbid_recorded_writes(view: torch.Tensor) -> None:
    """Have autograd treat it as a view that an `autograd.Function` has returned."""
    with torch._C.DisableTorchFunction():
        if torch.Tensor._is_view(view):
            _autograd._set_creation_meta(view, _autograd.CreationMeta.IN_CUSTOM_FUNCTION)


def is_checkpoint_node(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and "checkpoint" in node.target.__name__


def is_function_node(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and "autograd_function" in node.target.__name__


def body_of(call: torch.fx.Node) -> torch.fx.Graph:
    """That of a checkpoint, or the forward of an `autograd.Function`."""
    return getattr(call.graph.owning_module, str(call.all_input_nodes[0].target)).graph


def nodes_within(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """Its own, and those of its subgraphs."""
    parts: Iterator[Any] = graph.owning_module.modules()
    return (node for part in parts if hasattr(part, "graph") for node in part.graph.nodes)


def forbid_recomputing(node: torch.fx.Node) -> None:
    """If the compiled backward pass needs what this node of Dynamo's graph computes, the forward pass saves it."""
    checkpoint: Any = importlib.import_module("torch.utils.checkpoint")
    if "recompute" not in node.meta:
        node.meta["recompute"] = 0 if RELEASE < (2, 5) else checkpoint.CheckpointPolicy.MUST_SAVE
        make_cache_key_differ(node, "saved")


def make_cache_key_differ(node: torch.fx.Node, mark: str) -> None:
    """The key of AOTAutograd's cache has the code of Dynamo's graph, and nothing else of ours."""
    node._rename(f"{mark}_{node.name}")


class _KeepGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def with_history_of(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """An alias of the values that is no view, and that passes its gradient on to the tensor."""
    with torch.enable_grad():
        return _KeepGradient.apply(tensor, values)
