"""The operators that a compiled function comes down to, as text that does not depend on the torch release."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# Releases differ in how many of these they record, and in which spelling of a reshape they choose.
_UNSEEN = (aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default)
_SPELLINGS = {"aten._unsafe_view": "aten.view", "aten._reshape_alias": "aten.view"}
_DEFAULT_OPTIONS = {"layout": torch.strided, "pin_memory": False, "memory_format": torch.preserve_format}


def captured_graph(function: Callable[..., object], *args: object, **kwargs: object) -> str:
    """Compile the call as one graph, run it without autograd, and give the operators on the plain inner tensors."""
    texts: list[str] = []

    def record(module: torch.fx.GraphModule, inputs: object) -> object:
        texts.append(_as_text(module.graph))
        return make_boxed_func(module.forward)

    def call(args: Sequence[object], kwargs: dict[str, object]) -> object:
        return function(*args, **kwargs)

    # Dynamo keeps its cache on the code object, and limits its size.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    with torch.no_grad():
        torch.compile(fresh, backend=aot_autograd(fw_compiler=record), fullgraph=True, dynamic=False)(args, kwargs)
    if not texts:
        raise ValueError(f"{function!r} runs no tensor operator, so there is no graph")
    return texts[0]


def assert_graph(function: Callable[..., object], args: Sequence[object], expected: str) -> None:
    """Compare `captured_graph` with an inline string, which `EXPECTTEST_ACCEPT=1` writes or updates."""
    import expecttest

    __tracebackhide__ = True
    expecttest.assert_expected_inline(captured_graph(function, *args), expected, skip=1)


def _as_text(graph: torch.fx.Graph) -> str:
    """Values are numbered as the results need them, so neither the order of the inputs nor dead code shows."""
    names: dict[torch.fx.Node, str] = {}
    inputs: list[str] = []
    lines: list[str] = []

    def spell(value: object) -> str:
        if isinstance(value, torch.fx.Node):
            return names[value] if value in names else define(value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(spell, value))}]"
        return repr(value).removeprefix("torch.")

    def define(node: torch.fx.Node) -> str:
        if node.op != "call_function":
            names[node] = f"in{len(inputs)}"
            inputs.append(f"{names[node]}: {_type_of(node)}")
        elif node.target in _UNSEEN:
            names[node] = spell(node.args[0])
        else:
            arguments = [*map(spell, node.args), *(f"{key}={spell(value)}" for key, value in _options(node).items())]
            names[node] = f"v{len(lines)}"
            lines.append(f"{names[node]}: {_type_of(node)} = {_name_of(node.target)}({', '.join(arguments)})")
        return names[node]

    (output,) = (node for node in graph.nodes if node.op == "output")
    for node in _in_order_of_need([node for node in graph.nodes if node.op == "call_function" and node.is_impure()]):
        spell(node)
    results = [leaf for leaf in tree_leaves(output.args) if isinstance(leaf, torch.fx.Node)]
    for node in _in_order_of_need(results):
        spell(node)
    return "\n".join([*inputs, *lines, f"return {', '.join(map(spell, results))}".rstrip()])


def _in_order_of_need(results: Sequence[torch.fx.Node]) -> list[torch.fx.Node]:
    """Each node after its arguments, without recursion: a model's graph is deeper than Python's stack."""
    ordered: dict[torch.fx.Node, None] = {}
    pending = list(reversed(results))
    while pending:
        missing = [node for node in pending[-1].all_input_nodes if node not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _options(node: torch.fx.Node) -> dict[str, object]:
    source = next((argument.meta.get("val") for argument in node.all_input_nodes), None)
    unchanged = {**_DEFAULT_OPTIONS, "device": getattr(source, "device", torch.device("cpu"))}
    return {key: value for key, value in sorted(node.kwargs.items()) if value not in (None, unchanged.get(key))}


def _name_of(target: Any) -> str:
    name = str(target.overloadpacket) if hasattr(target, "overloadpacket") else target.__name__
    return _SPELLINGS.get(name, name)


def _type_of(node: torch.fx.Node) -> str:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return "tuple" if isinstance(value, (list, tuple)) else type(value).__name__
