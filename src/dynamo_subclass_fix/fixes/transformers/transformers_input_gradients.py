"""Trace the hook that makes a frozen embedding's output require a gradient.

transformers and peft install it for gradient checkpointing, and it calls `output.requires_grad_(True)`, which no graph
can do. Leaving the call out would be wrong: a re-entrant checkpoint that runs outside the graph would silently give its
adapters no gradient. So the output is tied to a graph input that does require one. If the output leaves the graph,
where the program may ask for its `.grad`, it is written into a real leaf that is made before the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import TensorVariable, UserFunctionVariable
from torch.fx import Node

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, is_fullgraph, restart, site_of
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, pinned

# The hooks are closures that a model may have held since before this patch, so they are known by name.
_HOOK_NAMES = ("make_inputs_require_grad", "make_inputs_require_grads")
#: For each tied node, the call of the hook that made it.
_TIED: Note[dict[Node, Hashable]] = Note("tied", dict)


def install(seams: Seams) -> None:
    seams.wrap(TensorVariable, "call_method", _call_method, expects=("self", "tx", "name", "args", "kwargs"))
    seams.wrap(OutputGraph, "compile_and_call_fx_graph", _check_results, expects=("self", "tx", "rv"))
    precede_instruction(seams, "STORE_ATTR", _set_attribute)


def _call_method(
    original: Callable[..., object],
    tensor: TensorVariable,
    tx: Translator,
    name: str,
    args: Arguments,
    kwargs: Keywords,
) -> object:
    is_hook = name == "requires_grad_" and tx.output.current_tx.f_code.co_name in _HOOK_NAMES
    if not (is_hook and _switches_gradient_on(tensor, [*args, *kwargs.values()])):
        return original(tensor, tx, name, args, kwargs)
    return tensor if _make_leaf(tx, tensor) else original(tensor, tx, name, args, kwargs)


def _set_attribute(tx: Translator, instruction: Instruction) -> bool:
    """T5 and its kin write `position_bias.requires_grad = True` to the same end."""
    if instruction.argval != "requires_grad" or package_of(tx) != "transformers":
        return False
    flag, tensor = (tracker.realize() for tracker in tx.stack[-2:])
    if not (type(tensor) is TensorVariable and _switches_gradient_on(tensor, [flag]) and _make_leaf(tx, tensor)):
        return False
    tx.popn(2)
    return True


def _make_leaf(tx: Translator, tensor: TensorVariable) -> bool:
    """Returns False where that must be left to Dynamo."""
    example, site = tensor.as_proxy().node.meta["example_value"], (_TIED, site_of(tx))
    if has_failed(tx, site):
        is_static = all(isinstance(size, int) for size in example.shape)
        if not (is_static or is_fullgraph(tx)) or tx.output.current_tracer is not tx.output.root_tracer:
            return False
        leaf = tx.output.synthetic_graph_input(
            _new_leaf, [tuple(map(int, example.shape)), example.dtype, example.device]
        )
        result = UserFunctionVariable(_fill).call_function(tx, [leaf, tensor], {})
        tensor.source, tensor.requires_grad, tensor.has_grad_fn = leaf.source, True, False
    elif torch.is_grad_enabled():
        result = UserFunctionVariable(_tie).call_function(tx, [tensor, pinned(tx, _anchor(tensor.device))], {})
        tensor.requires_grad = tensor.has_grad_fn = True
    else:
        result = tensor
    # The call works in place, so everything that holds this tracker must see the change.
    tensor.proxy = result.as_proxy()
    _TIED.of(tx.output)[tensor.proxy.node] = site
    return True


def _check_results(
    original: Callable[..., object], output: OutputGraph, tx: Translator, rv: Arguments, *args: object, **kwargs: object
) -> object:
    tied = _TIED.peek(output) or {}
    nodes = (result.as_proxy().node for result in rv if tied and isinstance(result, TensorVariable))
    if sites := [tied[node] for node in nodes if node in tied and not has_failed(tx, tied[node])]:
        restart(output.root_tx, sites, "a tensor that was made to require a gradient leaves the graph")
    return original(output, tx, rv, *args, **kwargs)


@never_a_root_frame
def _new_leaf(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)


def _fill(leaf: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        leaf.copy_(values)
    return leaf


def _switches_gradient_on(tensor: TensorVariable, flags: Arguments) -> bool:
    """Whether the call asks for a gradient on a value that the graph computed without one."""
    example = tensor.as_proxy().node.meta["example_value"]
    return (
        tensor.source is None
        and example.is_floating_point()
        and not example.requires_grad
        and all(flag.is_python_constant() and flag.as_python_constant() is True for flag in flags)
    )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient.new_zeros(1)  # An input that gets no gradient at all may be detached.


def _tie(tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    return _Tie.apply(tensor, anchor)


@functools.cache
def _anchor(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        anchor = torch.zeros(1, device=device, requires_grad=True)
    anchor.register_post_accumulate_grad_hook(_drop_gradient)
    return anchor


def _drop_gradient(anchor: torch.Tensor) -> None:
    anchor.grad = None  # It may be a CUDA graph's output, which cannot be added to after the next replay.
