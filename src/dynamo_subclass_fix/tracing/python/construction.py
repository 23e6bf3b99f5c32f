"""Making instances inside the graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._dynamo.variables import NumpyNdarrayVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.lists import SizeVariable
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, is_a, pinned, sequence_items
from dynamo_subclass_fix.tracing.backward.packing import note_new
from dynamo_subclass_fix.tracing.classes import MISSING, find_in_mro, is_traced_class
from dynamo_subclass_fix.tracing.dispatch.plain import graph_call, refuse_change_of_input, run_plain
from dynamo_subclass_fix.tracing.python.storage import note_write
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, is_input, is_tensor


def _check_convertible(tensor: VariableTracker, cls: type) -> None:
    if not is_tensor(tensor):
        break_graph(Cause.CONSTRUCTION, f"a {cls.__name__} is made from something that is not a tensor")
    if is_traceable_wrapper_subclass(fake_of(tensor)):
        break_graph(Cause.CONVERSION, f"a {type(fake_of(tensor)).__name__} becomes a {cls.__name__}")
    if cls is not Tensor and not is_traced_class(cls):
        break_graph(Cause.CONVERSION, f"a tensor becomes a {cls.__name__}, which is not traced")
    if find_in_mro(cls, "__del__") is not MISSING:
        break_graph(Cause.FINALISER, f"a {cls.__name__} is made, whose `__del__` a graph would not call")


def adopt(tx: Translator, tensor: VariableTracker, cls: type, is_detached: bool = False) -> VariableTracker:
    """Give the class to a tensor that was just computed, and that nothing else refers to."""
    _check_convertible(tensor, cls)
    if cls is Tensor:
        return tensor
    instance = Instance.over(tx, tensor, cls)
    instance.is_detached, instance.is_view = is_detached, not is_detached
    if instance.is_view and not torch.is_grad_enabled():
        state_of(tx.output).viewed_without_grad[id(fake_of(tensor))] = fake_of(tensor)
    note_new(tx, instance)
    return instance


def as_subclass(tx: Translator, tensor: VariableTracker, cls: VariableTracker) -> VariableTracker:
    return view_as_class(tx, tensor, cls.as_python_constant())


def view_as_class(tx: Translator, tensor: VariableTracker, cls: type) -> VariableTracker:
    _check_convertible(tensor, cls)
    return adopt(tx, graph_call(tx, torch.ops.aten.alias.default, tensor), cls)


def make_subclass(
    tx: Translator, cls: VariableTracker, data: VariableTracker, require_grad: VariableTracker | None = None
) -> VariableTracker:
    kind = cls.as_python_constant()
    _check_convertible(data, kind)
    if require_grad is not None and require_grad.as_python_constant():
        break_graph(Cause.NEW_LEAF, f"a new {kind.__name__} requires grad, and a graph cannot hold a new leaf")
    return adopt(tx, graph_call(tx, torch.detach, data), kind, is_detached=True)


def tensor_new(
    tx: Translator, cls: VariableTracker, *args: VariableTracker, **kwargs: VariableTracker
) -> VariableTracker:
    """`Tensor.__new__`: a view of a tensor, or else a new tensor from data or sizes."""
    kind, given = cls.as_python_constant(), [*args, *kwargs.values()]
    if len(given) == 1 and kwargs.keys() <= {"other"} and is_tensor(given[0]):
        return view_as_class(tx, given[0].realize(), kind)
    if any(map(_needs_real_values, given)):
        break_graph(
            Cause.CONSTRUCTION, f"a {kind.__name__} is made by converting an array, or a list that holds tensors"
        )
    if len(args) == 1 and isinstance(args[0], SizeVariable):  # A graph would turn it into a tuple, which means data.
        kwargs = {"size": args[0], **kwargs}
        args = ()
    made = run_plain(tx, pinned(tx, Tensor).call_function, list(args), kwargs)
    return adopt(tx, made, kind, is_detached=True)


def _needs_real_values(data: VariableTracker) -> bool:
    """A graph holds an array as a tensor, whose dtype the constructor would keep, and cannot read a list's tensors."""
    if isinstance(data, NumpyNdarrayVariable):
        return fake_of(data).dtype != torch.get_default_dtype()
    return _holds_tensor(data)


def _holds_tensor(data: VariableTracker) -> bool:
    return isinstance(data, TensorVariable) or any(map(_holds_tensor, sequence_items(data.realize()) or ()))


def change_class(tx: Translator, tensor: VariableTracker, cls: type) -> None:
    """`tensor.__class__ = cls`."""
    _check_convertible(tensor, cls)
    if is_input(tensor):
        refuse_change_of_input(tensor, "the class")
    is_given = not is_a(tensor, Instance) and (tensor.source is not None or tensor.as_proxy().node.op == "placeholder")
    if is_given or cls is Tensor or cls.__basicsize__ != tensor.python_type().__basicsize__:
        break_graph(Cause.CLASS_ASSIGNMENT, f"`__class__` is set to {cls.__name__}")
    if is_a(tensor, Instance):
        note_write(tx, tensor, "__class__", None)
        tensor.class_type = cls
        tensor.hold(tx, tensor)
    else:
        note_new(tx, Instance.convert(tx, tensor, cls))
