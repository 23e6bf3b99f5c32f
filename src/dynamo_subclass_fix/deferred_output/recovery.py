"""When a graph raises, make the deferred calls that eager would have made before the failing operation."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections.abc import Callable

import torch
from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GetItemSource, LocalSource, RandomValueSource, Source
from torch.fx._lazy_graph_module import _LazyGraphModule

from dynamo_subclass_fix.deferred_output.capture import Leaf
from dynamo_subclass_fix.deferred_output.replay import compiled_frame, replay
from dynamo_subclass_fix.deferred_output.rerun import Rerun, Start, name_of
from dynamo_subclass_fix.deferred_output.script import SCRIPT, Script
from dynamo_subclass_fix.torch_api.sources import value_of


def call_user_compiler(
    original: Callable[..., Callable], output: OutputGraph, module: fx.GraphModule, *args: object, **kwargs: object
) -> Callable:
    script = SCRIPT.peek(output)
    if script is None or not script.calls:
        return original(output, module, *args, **kwargs)
    recovery = _Recovery(script, module, output)
    # Dynamo does this to a backend's result, but cannot see through `run`. A lazy module prints when it raises.
    _LazyGraphModule.force_recompile(module)
    graph = original(output, module, *args, **kwargs)

    def run(*inputs: object) -> object:
        start = recovery.rerun.start(inputs)
        try:
            return graph(*inputs)
        except Exception as error:
            recovery.make_calls(start, error)
            raise

    return run


def _address(leaf: Leaf, output: OutputGraph) -> Source | str:
    if isinstance(leaf, RandomValueSource):  # Its own name is none that the frame knows.
        return GetItemSource(LocalSource(str(output.random_values_var)), leaf.random_call_index)
    return leaf if isinstance(leaf, Source) else name_of(leaf.as_proxy().node)


class _Recovery:
    def __init__(self, script: Script, module: fx.GraphModule, output: OutputGraph) -> None:
        #: Each call with its leaves, as sources and as names of the graph's values.
        self._entries = [
            (call, [_address(leaf, output) for leaf in leaves])
            for call, leaves in zip(script.calls, script.leaves_by_call)
        ]
        #: For each call, how many nodes precede it.
        self._places = [0] * len(script.calls)
        for count, node in enumerate(module.graph.nodes, start=1):
            if node in script.next_call:
                self._places[script.next_call[node]] = count
        self._places = list(itertools.accumulate(self._places, max))
        wanted = {leaf for _, leaves in self._entries for leaf in leaves if isinstance(leaf, str)}
        self.rerun = Rerun(module, self._places[-1], wanted)

    def make_calls(self, start: Start, error: Exception) -> None:
        """A call is left out only if the rerun fails before it, as the graph did."""
        entries, calls, values = self._entries, [], []
        trouble: Exception | None = None
        try:
            findings = self.rerun.run(start)
            # Inductor's kernels raise RuntimeError whatever eager's do.
            if findings.error is not None and isinstance(error, (type(findings.error), RuntimeError)):
                entries = entries[: bisect.bisect_right(self._places, findings.nodes_run)]
            known = findings.values
            if isinstance(findings.error, torch.cuda.OutOfMemoryError):  # The graph may have got further.
                trouble = findings.error
        except Exception as failure:  # noqa: BLE001 - no memory for the copies, say; text can still be emitted
            known, trouble = {}, failure
        frame = compiled_frame(self._entries[0][0])
        for call, leaves in entries:
            try:
                values += [
                    known[leaf] if isinstance(leaf, str) else value_of(leaf, frame.f_locals, frame.f_globals)
                    for leaf in leaves
                ]
            except Exception as failure:  # noqa: BLE001 - reported below; it must not hide the graph's own error
                trouble = trouble or failure
                break
            calls.append(call)
        replay(calls, *values)
        is_short_of_memory = isinstance(trouble, torch.cuda.OutOfMemoryError)
        if lost := (self._entries if is_short_of_memory else entries)[len(calls) :]:
            logging.getLogger("dynamo_subclass_fix").warning(
                "The compiled graph raised, and the output of these lines could not be worked out again (%r):\n  %s",
                trouble,
                "\n  ".join(dict.fromkeys(str(call.stack[0]) for call, _ in lost)),
            )
