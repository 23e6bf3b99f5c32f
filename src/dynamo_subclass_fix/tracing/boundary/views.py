"""Results that are views which AOTAutograd cannot remake, and so are taken eagerly after the graph.

It would call `as_strided` on a wrapper, which few support. Some releases fail on a detached view of another result.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import Graph, GraphModule, Node

from dynamo_subclass_fix.torch_api.autograd import with_history_of
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.targets import is_writing
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    has_history,
    is_no_grad_view,
    is_stale,
    memory_of,
    storages_of,
    tensors_of,
)
from dynamo_subclass_fix.tracing.classes import is_torch_code, is_traced_class, is_users_wrapper

Run = Callable[..., Sequence[Any]]
_SWITCHES = (torch._C._set_grad_enabled, _enter_inference_mode, _exit_inference_mode)
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def _is_viewing(node: Node) -> bool:
    is_torchs = node.op == "call_method" or node.target is torch.Tensor or isinstance(node.target, _NATIVE)
    is_torchs = is_torchs or (isinstance(node.target, types.FunctionType) and is_torch_code(node.target))
    if not is_torchs or is_writing(node) or not (results := tensors_of(node)) or not node.all_input_nodes:
        return False
    is_reshaped = any(is_writing(user) and _layouts(user) != _layouts(node) for user in node.users if tensors_of(user))
    memory = memory_of(node.all_input_nodes[0])
    are_views = all(storages_of(each) and storages_of(each) <= memory for each in results)
    return are_views and not is_reshaped


def _layouts(node: Node) -> str:
    with torch._C.DisableTorchFunction():
        return str([(fake.shape, fake.stride()) for fake in tensors_of(node)])


def _steps_to(node: Node) -> list[Node]:
    """The node, the views that it is taken from, and last what they are views of."""
    steps = [node]
    while _is_viewing(steps[-1]):
        steps.append(steps[-1].all_input_nodes[0])
    while len(steps) > 1 and not isinstance(steps[-1].meta.get("example_value"), torch.Tensor):
        steps.pop()  # A graph cannot return the tuple that an operator gives.
    return steps


def _is_beyond_the_compiler(chain: list[Node], shares_its_root: bool, written: set[int]) -> bool:
    if len(chain) == 1:  # It is no view, and may be a number.
        return False
    fakes, is_of_input = tensors_of(*chain), chain[-1].op == "placeholder"
    if all(is_users_wrapper(type(fake)) for fake in fakes):
        # For a lone view with a history AOTAutograd calls `_unsafe_view`, which a wrapper need not know.
        return shares_its_root or is_of_input or fakes[0].requires_grad
    if (
        chain[-1].target is with_history_of
    ):  # AOTAutograd would remake it from the assigned values, without its history.
        return True
    is_cut_off = fakes[-1].requires_grad and not all(map(has_history, fakes[:-1]))
    if is_of_input:  # AOTAutograd remakes such a view in the caller's grad mode, and after it has detached the input.
        is_detached = base_of(fakes[0]) is not base_of(fakes[-1])  # As a view, it would keep the input alive.
        if has_history(fakes[0]) and (is_detached or not fakes[-1].requires_grad):
            return False  # A write gave it that, which no new view has.
        if storages_of(fakes[-1]) & written and any(len(tensors_of(step)) > 1 for step in chain):
            return True  # It would take the parts of `unbind` or `split` from its own copy of the input.
        return is_detached or is_cut_off
    # A view from `no_grad()` requires grad and passes none. AOTAutograd would remake it with a history.
    return shares_its_root and is_cut_off


def take_views_afterwards(module: GraphModule) -> Callable[[Run], Run]:
    """Have the graph return what such views are taken from. The result wraps its compiled form, to take them."""
    nodes = list(module.graph.nodes)
    results = list(nodes[-1].args[0])
    chains = [_steps_to(result) for result in results if isinstance(result, Node)]
    uses = collections.Counter(chain[-1] for chain in chains)
    written = written_memory(module.graph) if any(chain[1:] for chain in chains) else set()
    beyond = (chain for chain in chains if _is_beyond_the_compiler(chain, uses[chain[-1]] > 1, written))
    moved = {node for chain in beyond for node in chain[:-1]}
    if not moved:
        return lambda run: run
    needed = [
        *(each for each in results if isinstance(each, Node)),
        *(each for node in nodes if node in moved for each in node.all_input_nodes),
    ]
    returned = [node for node in dict.fromkeys(needed) if node not in moved and node.op != "placeholder"]
    ending = Graph()
    inputs = (node for node in nodes if node.op == "placeholder")
    copies = {node: ending.placeholder(node.name) for node in (*inputs, *returned)}
    viewed = {
        each: None for node in nodes if node in moved for each in node.all_input_nodes if each.op == "placeholder"
    }
    aliases = {node: ending.call_function(_as_plain, (copies[node],)) for node in viewed}
    if switches := {node for node in nodes if node.target in _SWITCHES}:
        ending.call_function(torch._C._set_grad_enabled, (torch.is_grad_enabled(),))
    for node in filter((moved | switches).__contains__, nodes):
        copies[node] = ending.node_copy(node, lambda each: aliases.get(each, copies[each]))
    ending.output(tuple(copies[each] if isinstance(each, Node) else each for each in results))
    finish = GraphModule(torch.nn.Module(), ending).forward
    nodes[-1].args = (tuple(returned),)
    module.recompile()
    return lambda run: lambda *given: _without_overrides(finish, *given, *run(*given))


def _as_plain(value: Any) -> object:
    """An instance may override the method that takes the view, and that was traced."""
    if not is_traced_class(type(value)):
        return value
    with torch.set_grad_enabled(not (is_no_grad_view(value) or is_stale(value))):
        return torch.Tensor.as_subclass(value, torch.Tensor)


def _without_overrides(finish: Run, *values: object) -> Sequence[Any]:
    """The overrides were traced, and must not fire again."""
    with torch._C.DisableTorchFunctionSubclass():
        return finish(*values)
