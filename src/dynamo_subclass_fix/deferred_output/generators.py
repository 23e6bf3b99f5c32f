"""The random generators that a graph may draw from, and their states."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator

import torch
from torch import fx
from torch._subclasses import FakeTensor

from dynamo_subclass_fix.torch_api.tensors import tensors_of

States = dict[torch.Generator, torch.Tensor]


def gpus_of(nodes: Iterable[fx.Node]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return {tensor.device.index for tensor in tensors_of(*nodes) if tensor.device.type == "cuda"}


def may_draw(node: fx.Node) -> bool:
    """Torch tags its random operators. Python functions, modules, regions and subclasses may call one."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if any(type(tensor) is not FakeTensor for tensor in tensors_of(*node.all_input_nodes)):
        return True
    if node.op == "call_method":
        return _is_tagged_random(node.target)
    if not isinstance(node.target, types.BuiltinFunctionType):
        return True
    package = str(node.target.__module__).partition(".")[0]
    return _is_tagged_random(node.target.__name__) if package == "torch" else package not in ("_operator", "builtins")


@functools.cache
def _is_tagged_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return isinstance(packet, torch._ops.OpOverloadPacket) and any(
        torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in packet.overloads()
    )


def states_now(gpus: Iterable[int]) -> States:
    """A GPU's generator cannot be read while a CUDA graph is being recorded."""
    generators = [torch.cuda.default_generators[gpu] for gpu in gpus if not torch.cuda.is_current_stream_capturing()]
    return {generator: generator.get_state() for generator in (torch.default_generator, *generators)}


@contextlib.contextmanager
def rewound_to(states: States) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for generator, state in states.items():
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield
