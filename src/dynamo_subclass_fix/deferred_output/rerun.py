"""Run the start of Dynamo's graph again, uncompiled and on copies, to learn how far eager gets and with what values."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import fx

from dynamo_subclass_fix.deferred_output import generators
from dynamo_subclass_fix.torch_api.operators import active_autocasts, may_have_effects, under_autocasts
from dynamo_subclass_fix.torch_api.tensors import times_written

#: An input that the graph changes in place is copied before every call if it has no more elements than this.
_SMALL = 2**14


def name_of(node: fx.Node) -> str:
    """Dynamo merges the nodes of equal symbolic numbers late, so those go by their expression."""
    example = node.meta.get("example_value")
    return f"={example}" if isinstance(example, (torch.SymInt, torch.SymFloat, torch.SymBool)) else node.name


class Start(NamedTuple):
    """What a call of the graph began with."""

    inputs: list[object]
    random_states: generators.States


class Findings(NamedTuple):
    #: The wanted values that were reached, by `name_of`.
    values: dict[str, object]
    #: How many nodes ran, and what the next one raised.
    nodes_run: int
    error: Exception | None


class Rerun:
    """Make it before the backend is called, which may rewrite the graph. It keeps none of the trace's fake tensors."""

    def __init__(self, module: fx.GraphModule, length: int, wanted: Collection[str]) -> None:
        nodes = list(module.graph.nodes)
        # Old releases reach parameters and whole modules through attributes. Here they are further inputs.
        roots = [node for node in nodes if node.op == "placeholder"]
        held = [node for node in nodes[:length] if node.op in ("get_attr", "call_module")]
        self._held = [operator.attrgetter(str(node.target))(module) for node in held]
        self._graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in nodes[:length]:
            if _may_communicate(node, module) or may_have_effects(node) or any(map(_is_spoilt, node.all_input_nodes)):
                break
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"wanted_as": name_of(node)} if name_of(node) in wanted else {}
        self._versions = {}
        for index, node in enumerate([*roots, *held]):
            if node in copies and (node.op == "call_module" or copies[node].users or copies[node].meta):
                copies[node].meta["input"] = index
                self._versions[index] = None if node.op == "call_module" else times_written(node)
        self._changed = [index for index, version in self._versions.items() if version]
        self._gpus, self._may_draw = generators.gpus_of(copies), any(map(generators.may_draw, copies))
        self._grad_mode, self._autocasts = torch.is_grad_enabled(), active_autocasts()

    def start(self, inputs: Sequence[object]) -> Start:
        """Call this before the compiled graph, which may change its inputs and then raise."""
        values: list[Any] = [*inputs, *self._held]
        for index in self._changed:
            with torch._C.DisableTorchFunction():
                if values[index].numel() <= _SMALL:
                    values[index] = values[index].detach().clone().requires_grad_(values[index].requires_grad)
        return Start(values, generators.states_now(self._gpus) if self._may_draw else {})

    def run(self, start: Start) -> Findings:
        # Setting a stream also selects its GPU, so the current GPU's comes last.
        streams = [torch.cuda.current_stream(gpu) for gpu in (*self._gpus, None)] if self._gpus else []
        # A graph that stops halfway leaves grad mode, autocast and the like switched. They end with the thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._run, start, torch.empty(0).device, streams).result()

    def _run(self, start: Start, default_device: torch.device, streams: Sequence[torch.cuda.Stream]) -> Findings:
        for stream in streams:
            torch.cuda.set_stream(stream)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch._C.DisableTorchFunctionSubclass())
            inputs = {index: _copy(start.inputs[index], version) for index, version in self._versions.items()}
            modes.enter_context(generators.rewound_to(start.random_states))
            if default_device.type != "cpu":
                modes.enter_context(default_device)
            torch.set_grad_enabled(self._grad_mode)
            modes.enter_context(under_autocasts(self._autocasts))
            interpreter = _Interpreter(self._graph, inputs)
            try:
                interpreter.run(enable_io_processing=False)
            except Exception as error:  # noqa: BLE001 - where eager raises is the finding
                return Findings(interpreter.values, interpreter.nodes_run, error)
            return Findings(interpreter.values, interpreter.nodes_run, None)


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.Graph, inputs: dict[int, Any]) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback = False
        self.inputs, self.nodes_run = inputs, 0
        self.values: dict[str, object] = {}

    def run_node(self, node: fx.Node) -> object:
        value = self.inputs.get(node.meta.get("input", -1))
        if node.op == "call_module":
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            value = value(*args, **kwargs)  # type: ignore[misc]
        elif node.op not in ("placeholder", "get_attr"):
            value = super().run_node(node)
        if "wanted_as" in node.meta:
            self.values[node.meta["wanted_as"]] = value
        self.nodes_run += 1
        return value


def _copy(value: object, version: int | None) -> object:
    """Batch norm changes its statistics without counting it, so only parameters are trusted to stay as they are."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value)
    if not isinstance(value, torch.Tensor):
        return value
    alias = value.detach().requires_grad_(value.requires_grad and not value.is_inference())
    return alias if version == 0 and isinstance(value, torch.nn.Parameter) else alias.clone()


def _is_spoilt(node: fx.Node) -> bool:
    """Whether it is an input that the failed run may have changed, and that is too large to copy at every call."""
    if node.op not in ("placeholder", "get_attr") or not times_written(node):
        return False
    size = node.meta["example_value"].numel()
    return (size if isinstance(size, int) else size.node.hint) > _SMALL


def _may_communicate(node: fx.Node, module: fx.GraphModule) -> bool:
    """A collective that one rank repeats would wait for ever. It is, or hides in, a custom operator or a DTensor."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()) or node.op == "placeholder":
        return False
    if node.op == "get_attr":
        region = operator.attrgetter(str(node.target))(module)
        return isinstance(region, fx.GraphModule) and any(_may_communicate(part, region) for part in region.graph.nodes)
    is_operator = isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    if is_operator and not str(node.target).startswith(("aten.", "prims.")):
        return True
    examples = (part.meta.get("example_value") for part in (node, *node.all_input_nodes))
    return any(type(example).__module__.startswith("torch.distributed") for example in examples)
