"""The operator: what the graph says about one call, and the operator's schema."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.opaque_ops import old_releases
from dynamo_subclass_fix.opaque_ops.declaration import Declaration
from dynamo_subclass_fix.opaque_ops.execution import Body, Execution, Input, Output, Plan, View
from dynamo_subclass_fix.opaque_ops.old_releases import COMPILES_MUTATING_OPERATORS, KNOWS_PENDING_WRITES
from dynamo_subclass_fix.opaque_ops.wrappers import pack, unpack
from dynamo_subclass_fix.torch_api.frames import is_dispatch_tracing, is_trial_run
from dynamo_subclass_fix.torch_api.operators import UNCAPTURABLE, active_autocasts, define_operator, host_operand
from dynamo_subclass_fix.torch_api.tensors import storages_of

#: Each is owned by its declaration.
_executions: weakref.WeakValueDictionary[str, Execution] = weakref.WeakValueDictionary()
_operators: dict[str, Callable[..., Any]] = {}
_defining = threading.Lock()


class Operands(NamedTuple):
    tensors: tuple[Tensor, ...]
    #: For each tensor, its name in messages.
    labels: tuple[str, ...]
    written: frozenset[int]
    integers: tuple[int, ...]
    #: What the call claims to write to, and its ticket. The function sees neither.
    world: Tensor | None = None
    ticket: Tensor | None = None
    #: The number of the call in Dynamo's graph.
    site: int = 0
    #: Whether eager would run the function with gradients enabled.
    has_grad: bool = False


def call_operator(
    declaration: Declaration, body: Body, operands: Operands, templates: Sequence[Tensor], is_backward: bool = False
) -> list[Tensor]:
    """Put `body(tensors, integers)` into the graph as one operator, whose results are like `templates`."""
    integers = list(operands.integers)

    def keep(values: Sequence[Any]) -> slice:
        integers.extend(values)
        return slice(len(integers) - len(values), len(integers))

    tensors: list[Tensor] = []
    inputs: list[Input] = []
    packings = []
    for index, (operand, label) in enumerate(zip(operands.tensors, operands.labels)):
        packings.append(unpack(operand, tensors, keep))
        for tensor in tensors[len(inputs) :]:
            if tensor.layout is not torch.strided or tensor.is_nested:
                problem = f"`{label}` is a sparse or nested tensor, which is unsupported. Pass its dense parts."
                raise TypeError(declaration.says(problem))
            base = old_releases.base_to_write_through(tensor) if index in operands.written else None
            view = None
            if base is not None and base.dtype == tensor.dtype:
                offset = tensor.storage_offset() - base.storage_offset()
                view = View(keep(tensor.shape), keep(tensor.stride()), keep([offset]))
                tensors[len(inputs)] = tensor = base
            inputs.append(Input(label, index in operands.written, keep(tensor.stride()), view))
    overlaps = [
        (group, keep([tensors[index].storage_offset() * tensors[index].element_size() for index in group]))
        for group in _sharing_memory(tensors)
        if any(inputs[index].is_written for index in group)
    ]
    empties: list[Tensor] = []
    result_packings = [unpack(template, empties, keep) for template in templates]
    outputs = [Output(keep(t.shape), keep(t.stride()), t.dtype, t.device) for t in empties]
    autocasts = () if is_backward else active_autocasts()
    plan = Plan(
        declaration,
        body,
        is_backward,
        inputs,
        packings,
        overlaps,
        outputs,
        result_packings,
        autocasts,
        operands.world is not None,
        operands.ticket is not None,
        None if declaration.pure or not KNOWS_PENDING_WRITES else operands.has_grad,
    )
    surroundings = (
        declaration.surroundings() if operands.site > 0 and is_dispatch_tracing() and not is_trial_run() else None
    )
    if surroundings is not None:
        if surroundings.is_written_by_the_graph():  # With the patches on, the graph has broken.
            raise RuntimeError(
                declaration.says("it may read a tensor that the graph writes to. Pass that as an argument.")
            )
        plan = plan._replace(is_written_after=surroundings.is_written_after(declaration.name, operands.site))
    # Disk caches see the key. It says all that the compiled code depends on, and nothing about this process.
    key = hashlib.sha256(repr(plan).encode()).hexdigest()[:16]
    execution = _executions[key] = declaration.owned.setdefault(key, Execution(plan))
    if surroundings is not None:
        execution.shared = surroundings.read_by_the_graph() or execution.shared

    reads = [tensor for tensor, entry in zip(tensors, inputs) if not entry.is_written]
    writes = [tensor for tensor, entry in zip(tensors, inputs) if entry.is_written]
    reads += [] if operands.ticket is None else [operands.ticket]
    reads += [] if operands.world is None else [operands.world]
    if tensors and all(map(old_releases.is_traced_as_constant, tensors)):
        reads.append(torch.empty(0, device=tensors[0].device))  # Or the function would run while compiling.
    name, capturable = declaration.name, declaration.capturable
    if not capturable and any(tensor.is_cuda for tensor in (*tensors, *empties)):
        reads.append(host_operand())
    operator = _operator_for(
        f"{name}_backward" if is_backward else name, len(writes), len(outputs) + plan.has_world, capturable
    )
    returned = operator(key, integers, reads, *writes)
    results = [returned] if isinstance(returned, Tensor) else list(returned or ())
    # An operator that itself wrote to the world would keep the graph out of Inductor's cache on some releases.
    for tensor, new in zip([*([] if operands.world is None else [operands.world]), *writes], results[len(outputs) :]):
        tensor.copy_(new)
    if operands.written and not is_trial_run():
        for index in operands.written:
            old_releases.note_write(operands.tensors[index])
    return [pack(packing, results, integers) for packing in result_packings]


def _sharing_memory(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_storage[frozenset(storages_of(tensor))].append(index)
    return [tuple(group) for group in by_storage.values() if len(group) > 1]


def _operator_for(name: str, write_count: int, output_count: int, capturable: bool) -> Callable[..., Any]:
    """Compilers take a mutating operator only if its schema spells out each result, so each arity has its own."""
    name = f"{name}_w{write_count}_r{output_count}"
    with _defining:
        if name not in _operators:
            if COMPILES_MUTATING_OPERATORS:
                writes = [f", Tensor(w{index}!) write{index}" for index in range(write_count)]
            else:
                writes = [f", Tensor write{index}" for index in range(write_count)]
                output_count += write_count
            results = ", ".join(["Tensor"] * output_count)
            signature = f"(str key, SymInt[] integers, Tensor[] reads{''.join(writes)}) -> ({results})"
            _operators[name] = define_operator(name, signature, _run, _run_fake, () if capturable else UNCAPTURABLE)
            if not write_count and not output_count:
                torch.fx.node._side_effectful_functions.add(_operators[name])
    return _operators[name]


def _execution_of(key: str) -> Execution:
    if (execution := _executions.get(key)) is None:
        raise ReferenceError("dynamo_subclass_fix: a graph calls an opaque function that has been freed. Keep it.")
    return execution


def _run(key: str, integers: list[int], reads: list[Tensor], *writes: Tensor) -> object:
    return _as_returned(_execution_of(key).run(integers, reads, writes))


def _run_fake(key: str, integers: list[int], reads: list[Tensor], *writes: Tensor) -> object:
    plan = _executions[key].plan
    results = [
        torch.empty_strided(integers[output.size], integers[output.stride], dtype=output.dtype, device=output.device)
        for output in plan.outputs
    ]
    results += [torch.empty(1, dtype=torch.uint8, device="cpu")] if plan.has_world else []
    if not COMPILES_MUTATING_OPERATORS:
        results += [tensor.new_empty(tensor.shape) for tensor in writes]
    return _as_returned(results)


def _as_returned(results: list[Tensor]) -> object:
    return results[0] if len(results) == 1 else tuple(results) or None
