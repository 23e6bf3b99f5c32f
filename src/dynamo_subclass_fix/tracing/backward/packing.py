"""The program's hooks on saved tensors, which run within the graph.

There an instance that the graph has made is a plain tensor, and an input still has the attributes that it came with.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from dynamo_subclass_fix.torch_api.autograd import saved_tensor_hooks
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.memory import steps_in_one_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Translator, dict_items
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.mentions import (
    A_STORE,
    ASKS_FOR_ATTRIBUTES,
    mentions_of,
    names_of_class,
    passes_an_argument_on,
)
from dynamo_subclass_fix.tracing.state import state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of

#: The instances that the graph has made, or whose attributes it has set.
_UNLIKE_EAGERS: Note[list[Instance]] = Note("unlike eager's", list)
#: Any other code may then look at it.
_KEEPS_ITS_ARGUMENT = (A_STORE, "append", "appendleft", "add", "extend", "insert", "put", "setdefault", "update", "ref")
_IS_GUARDED = Note("guards the program's hooks", bool)


def _function_of(hook: Any) -> object:
    while isinstance(hook, (functools.partial, types.MethodType)):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    if isinstance(hook, type):
        return vars(hook).get("__init__", hook)
    return hook if isinstance(hook, types.FunctionType) or not callable(hook) else type(hook).__call__


def _users_hooks() -> list[object]:
    """Those of `checkpoint` and `save_on_cpu` treat every tensor alike."""
    hooks = map(_function_of, saved_tensor_hooks())
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("torch.")]


def _code_of_hooks() -> list[types.CodeType | None]:
    return [getattr(hook, "__code__", None) for hook in _users_hooks()]


def _guard_hooks(tx: Translator) -> None:
    if not _IS_GUARDED.peek(tx.output):
        _IS_GUARDED.set(tx.output, True)
        traced = _code_of_hooks()
        text = f"saved tensors have {'the same' if traced else 'no'} hooks of the program's"
        guard_with(tx.import_source("builtins"), lambda _: _code_of_hooks() == traced, lambda _: text)


def guard_hooks_if_they_matter(tx: Translator) -> None:
    """Call this when the graph ends."""
    if any(_is_saved(tx, instance) for instance in _UNLIKE_EAGERS.of(tx.output)):
        _guard_hooks(tx)


def _hooks_read_the_base() -> bool:
    return any("_base" in code.co_names for code in _code_of_hooks() if code is not None)


def refuse_hooks_that_read_the_base(tx: Translator) -> None:
    """Call this when the graph ends. The compiler detaches each view that it saves, such as a weight's transpose."""
    inputs = state_of(tx.output).inputs.values()
    if not (
        torch.is_grad_enabled() and any(SavedTensors.of(tx.output).holds_a_view_of(fake_of(each)) for each in inputs)
    ):
        return
    if _hooks_read_the_base():
        happened = "hooks on saved tensors read `_base`, which a view that the compiler saves has lost"
        break_graph(Cause.HOOK_SEES_WRITE, happened, "Know a weight by `untyped_storage().data_ptr()`")
    guard_with(tx.import_source("builtins"), lambda _: not _hooks_read_the_base(), lambda _: "no hook reads `_base`")


def _is_saved(tx: Translator, instance: Instance) -> bool:
    return SavedTensors.of(tx.output).holds(fake_of(instance))


def _hooks_mention(tx: Translator, names: Collection[object]) -> bool:
    hooks = saved_tensor_hooks()
    return not is_fullgraph(tx) if None in hooks else not mentions_of(tx.output, hooks).isdisjoint(names)


def _is_view_of_an_input(node: Node) -> bool:
    return any(step.op == "placeholder" for step in steps_in_one_memory(node))


def _would_be_missed(tx: Translator, instance: Instance) -> bool:
    """Which activations are saved is the compiler's choice, so they matter only to hooks that ask for a class."""
    is_passed_on = any(code is None or passes_an_argument_on(code) for code in _code_of_hooks()[:1])
    may_be_kept = is_passed_on and not is_fullgraph(tx) and _hooks_mention(tx, _KEEPS_ITS_ARGUMENT)
    if may_be_kept and _is_view_of_an_input(instance.as_proxy().node):
        return True
    keys = [] if instance.namespace is None else [key.as_python_constant() for key, _ in dict_items(instance.namespace)]
    return _hooks_mention(tx, {*names_of_class(instance.class_type), *instance.entries, *instance.fields, *keys})


def _proved_wrong_if_saved(tx: Translator, instance: Instance, topic: object, is_missed: Callable[[], bool]) -> bool:
    _UNLIKE_EAGERS.of(tx.output).append(instance)
    if not (_users_hooks() and proved_wrong(tx, topic, lambda: _is_saved(tx, instance) and is_missed())):
        return False
    _guard_hooks(tx)  # A call without these hooks needs no break.
    return True


def _refuse_new(instance: Instance) -> None:
    happened = f"a {instance.class_type.__name__} is made and saved, and hooks on saved tensors would get a plain one"
    break_graph(Cause.HOOK_SEES_WRITE, happened, "Make it before the call, or let the hooks not depend on its class")


def note_new(tx: Translator, instance: Instance) -> None:
    if _proved_wrong_if_saved(tx, instance, note_new, lambda: _would_be_missed(tx, instance)):
        _refuse_new(instance)


def note_saved_by_a_function(tx: Translator, instance: Instance) -> None:
    """What an `autograd.Function` makes and saves does not show in the outer graph."""
    if instance.real is None:
        _guard_hooks(tx)
        if _users_hooks() and _would_be_missed(tx, instance):
            _refuse_new(instance)


def note_attribute_write(tx: Translator, instance: Instance, name: str) -> None:
    def is_missed() -> bool:
        return not is_fullgraph(tx) or _hooks_mention(tx, {name, *ASKS_FOR_ATTRIBUTES})

    if _proved_wrong_if_saved(tx, instance, note_attribute_write, is_missed):
        happened = f"`{name}` is set on a {instance.class_type.__name__} under saved-tensor hooks"
        break_graph(Cause.HOOK_SEES_WRITE, happened)
