"""Which way a model takes to its program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.fx import map_arg
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.exporting.capture import Dimension, captured
from dynamo_subclass_fix.exporting.errors import ExportError
from dynamo_subclass_fix.exporting.old_releases import loadable_parameters
from dynamo_subclass_fix.exporting.wrapper_weights import lowered
from dynamo_subclass_fix.opaque_ops.graph_call import IS_EXPORTING
from dynamo_subclass_fix.protocol.conversion import slots_in
from dynamo_subclass_fix.protocol.wrapper import Wrapper
from dynamo_subclass_fix.torch_api.introspection import subclasses_of
from dynamo_subclass_fix.tracing.classes import computes_like_tensor, is_traced_class, is_users_wrapper

#: Torch's own export, with all but the model and `strict` given.
Export = Callable[..., ExportedProgram]


def export_model(export: Export, model: nn.Module, args: Any, kwargs: Any) -> ExportedProgram:
    classes = {type(slot.tensor) for _, slot in slots_in(model)}
    has_instances = any(map(is_traced_class, classes))
    if not has_instances and not any(issubclass(cls, Wrapper) for cls in classes):
        return _as_torch_does_or_lowered(export, model)
    for each in tree_leaves((args, kwargs)):
        if is_traced_class(type(each)) or is_users_wrapper(type(each)):
            raise ExportError(f"it is given a {type(each).__name__}. A program takes plain tensors.")
    plain = captured(model, args, kwargs or {}, _dynamic_dimensions(export, model)) if has_instances else model
    with lowered(plain):
        program = _standing_alone(export, plain)
    are_only_marked = has_instances and all(_is_only_a_mark(slot.tensor) for _, slot in slots_in(model))
    return _torchs_if_alike(export, model, program) if are_only_marked else program


def _is_only_a_mark(weight: Tensor) -> bool:
    cls = type(weight)
    return cls in (Tensor, nn.Parameter) or (is_traced_class(cls) and computes_like_tensor(cls) and not vars(weight))


def _torchs_if_alike(export: Export, model: nn.Module, ours: ExportedProgram) -> ExportedProgram:
    """Torch can export such weights itself, but drops their class, and so is wrong for a model that asks for it."""
    try:
        theirs = export(model)
    except Exception:  # noqa: BLE001 - the model needs the class, and our program is the answer.
        return ours
    return theirs if _steps_of(theirs) == _steps_of(ours) else ours


def _steps_of(program: ExportedProgram) -> list[object]:
    """What it computes, with each weight known by its memory and not by its name."""
    signature, steps = program.graph_signature, [node for node in program.graph.nodes if node.op != "placeholder"]
    weights = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    stored: dict[str, Any] = {**program.constants, **program.state_dict}
    known = {name: f"at {stored[key].data_ptr()}" for name, key in weights.items()}
    known |= {node.name: f"step {place}" for place, node in enumerate(steps)}
    return [(node.target, map_arg((node.args, node.kwargs), lambda n: known.get(n.name, n.name))) for node in steps]


def _as_torch_does_or_lowered(export: Export, model: nn.Module) -> ExportedProgram:
    """Whether `forward` builds a wrapper shows only when it runs."""
    try:
        program = export(model)
    except Exception as failure:
        if not any(map(is_users_wrapper, subclasses_of(Tensor))):
            raise
        with lowered(model) as lowering:
            try:
                program = _standing_alone(export, model)
            except Exception:
                if lowering.has_met_a_wrapper:
                    raise
        if not lowering.has_met_a_wrapper:
            raise failure from failure.__cause__
        return program
    values = (*program.constants.values(), *(node.meta.get("val") for node in program.graph.nodes))
    if not any(isinstance(value, Wrapper) for value in values):
        return program
    with lowered(model):  # Nobody could load that program without this package.
        return _standing_alone(export, model)


def _standing_alone(export: Export, model: nn.Module) -> ExportedProgram:
    """Strict tracing would add nothing, as Dynamo does not run the code of a wrapper but only records it."""
    token = IS_EXPORTING.set(True)
    try:
        with loadable_parameters(model):
            program = export(model, strict=False)
    finally:
        IS_EXPORTING.reset(token)
    if any(map(is_fake, program.constants.values())):
        raise ExportError(
            "it makes a tensor in a way that export does not record, such as `as_subclass` or `Parameter`."
        )
    return program


class _SeenEnough(Exception):
    """Ends an export whose only purpose was to show us its inputs."""


def _dynamic_dimensions(export: Export, model: nn.Module) -> list[Dimension]:
    """`dynamic_shapes` has many forms, so export itself is asked what it makes of the inputs."""
    probe, found = nn.Module(), list[Dimension]()

    @functools.wraps(model.forward)
    def forward(*args: object, **kwargs: object) -> None:
        for at, each in enumerate(tree_leaves((args, kwargs))):
            if isinstance(each, torch.SymInt):
                raise ExportError("an integer argument is dynamic. Pass a tensor.")
            sizes = each.shape if isinstance(each, Tensor) else ()
            found.extend((at, dim) for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt))
        raise _SeenEnough

    probe.forward = forward
    with contextlib.suppress(_SeenEnough):
        export(probe, strict=False)
    return found
