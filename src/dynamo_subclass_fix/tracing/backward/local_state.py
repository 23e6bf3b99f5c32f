"""Variables, lists and objects that the traced code has made, and that a backward, a hook or a checkpoint reads.

Eager reads them again in the backward pass, when the rest of the call has changed them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.torch_api.tensors import has_history
from dynamo_subclass_fix.torch_api.trackers import (
    TRACKS_EVERY_CELL,
    Arguments,
    Translator,
    dict_items,
    is_a,
    pending_writes,
    unwrapped,
)
from dynamo_subclass_fix.tracing.backward.assumptions import Path, likeness_test
from dynamo_subclass_fix.tracing.backward.lookahead import steps_ahead
from dynamo_subclass_fix.tracing.backward.lookups import assume_paths_stay, cell_of, receiver_of, refuse_if
from dynamo_subclass_fix.tracing.python.contents import (
    constant_of,
    is_container,
    items_in,
    made_within_reach,
    outliving,
)
from dynamo_subclass_fix.tracing.python.objects import is_new_object
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of
from dynamo_subclass_fix.tracing.watching import watching

SCALARS = (int, float, bool, str, torch.dtype, type(None))
_READING = (
    "BINARY_",
    "CONTAINS",
    "COMPARE",
    "GET_ITER",
    "UNPACK",
    "LIST_EXTEND",
    "DICT_",
    "CALL",
    "TO_BOOL",
    "UNARY_NOT",
)
_ONLY_STORING = ("append", "extend", "add", "update")


class _Read(NamedTuple):
    holder: VariableTracker
    #: The name of a variable or an attribute, or the key of an item. None stands for all the items.
    key: object
    #: Gives what the read would find at this point of the trace.
    repeat: Callable[[], list[VariableTracker | None]]


class _Reader:
    def __init__(self, tx: Translator, roots: Arguments) -> None:
        self._made = made_within_reach(tx, roots)
        self.reads: dict[tuple[int, object], _Read] = {}
        self._steps = 0

    def note_step(self, original: Callable[[Translator], object], tx: Translator) -> object:
        self._steps = steps = self._steps + 1
        before, outcome = list(tx.stack), original(tx)
        opname, name = tx.current_instruction.opname, tx.current_instruction.argval
        if opname == "LOAD_DEREF" and (cell := cell_of(tx, name)) is not None:
            self._note(cell, name, functools.partial(_attribute, tx, cell, "cell_contents"))
        elif opname == "LOAD_DEREF" and not TRACKS_EVERY_CELL:
            self._note_outermost_variable(tx, name)
        elif opname in ("LOAD_ATTR", "LOAD_METHOD") and id(holder := unwrapped(before[-1])) in self._made:
            self._note(holder, name, functools.partial(_attribute, tx, holder, name))
        elif opname.endswith(("_IF_TRUE", "_IF_FALSE")):
            self._note_operands(tx, before[-1:])
        # The instructions of a function that is called are watched in their turn.
        elif opname.startswith(_READING) and steps == self._steps:
            self._note_operands(tx, before[min(len(before), len(tx.stack)) - 1 :], opname.startswith("BINARY_"))
        return outcome

    def _note(self, holder: VariableTracker, key: object, repeat: Callable[[], list[Any]]) -> None:
        self.reads[id(holder), key] = _Read(holder, key, repeat)

    def _note_outermost_variable(self, tx: Translator, name: str) -> None:
        """Old releases keep a cell of the outermost frame among its local variables."""
        root, found = tx.output.root_tx, tx.stack[-1]
        if name in root.f_code.co_cellvars and not differs(root.symbolic_locals.get(name), found):
            self._made.update(made_within_reach(tx, [found]))
            self._note(found, name, lambda: [root.symbolic_locals.get(name, found)])

    def _note_operands(self, tx: Translator, stack: Arguments, is_subscript: bool = False) -> None:
        given = [unwrapped(each) for each in stack if each is not None]
        for at, operand in enumerate(given):
            holder, method = receiver_of(operand), vars(operand).get("name") if is_a(operand, VariableTracker) else None
            if id(holder) not in self._made or (holder is not operand and method in _ONLY_STORING):
                continue
            keys = [key for key in map(constant_of, given[at + 1 : at + 2]) if type(key) in (int, str)]
            if is_container(holder):
                key = keys[0] if keys and (is_subscript or method == "get") else None
                self._note(holder, key, functools.partial(items_in, holder, key))
            elif keys and isinstance(name := keys[0], str):  # as by `getattr`
                self._note(holder, name, functools.partial(_attribute, tx, holder, name))
            elif any(vars(each).get("fn") is vars for each in given[:at]):
                self._note(holder, "__dict__", functools.partial(_attribute, tx, holder, "__dict__"))


@contextlib.contextmanager
def noting_local_state(tx: Translator, roots: Arguments, is_checkpoint: bool) -> Iterator[None]:
    """The roots are the function and its arguments."""
    reader = _Reader(tx, roots)
    with watching(InstructionTranslatorBase, "step", reader.note_step):
        yield
    for read in reader.reads.values():
        if read.key == "__dict__":  # Torch 2.14 would send later writes through this, to a record that it has dropped.
            vars(read.holder).pop("dict_vt", None)
        is_changed = functools.partial(_may_change, tx.output.root_tx, read, read.repeat())
        what = f"a {read.holder.python_type().__name__}" if is_container(read.holder) else f"`{read.key}`"
        refuse_if(tx, None, is_changed, what if is_checkpoint else "")


def _may_change(root: Translator, read: _Read, found: list[VariableTracker | None]) -> bool:
    """Ask this when the graph ends. What the caller may go on to change is checked when backward starts."""
    if len(now := read.repeat()) != len(found) or any(map(differs, now, found)):
        return True
    holder, is_returning = read.holder, root.current_instruction.opname.startswith("RETURN_")
    if holder.source is not None or not follows_an_instance(root.output):
        return False
    if not (is_container(holder) or is_new_object(holder)):
        stores = (step.argval for step in steps_ahead(root) if step.opname in ("STORE_DEREF", "STORE_ATTR"))
        return not is_returning and read.key in stores
    if id(holder) not in outliving(root):
        return False
    parts: Arguments = []
    VariableTracker.visit(parts.append, holder)
    # The check holds a container, and so would close a cycle through the `grad_fn` of a result in it.
    if not is_returning or any(is_a(each, TensorVariable) and has_history(fake_of(each)) for each in parts):
        return not is_fullgraph(root)
    assume_paths_stay(root, holder, _paths_of(read))
    return False


def _paths_of(read: _Read) -> list[Path]:
    if read.key is not None:
        return [((not is_container(read.holder), read.key),)]
    is_dictionary, items = is_a(read.holder, ConstDictVariable), vars(read.holder)["items"]
    keys = (constant_of(key) for key, _ in dict_items(read.holder)) if is_dictionary else range(len(items))
    return [(), *(((False, key),) for key in keys)]


def _attribute(tx: Translator, holder: VariableTracker, name: str) -> list[VariableTracker | None]:
    entries = holder.entries if is_a(holder, Instance) else pending_writes(tx, holder)
    return list(entries.values()) if name == "__dict__" else [entries.get(name)]


def differs(now: VariableTracker | None, found: VariableTracker | None) -> bool:
    if now is None or found is None:
        return now is not found
    if unwrapped(now) is unwrapped(found):
        return False
    return type(old := constant_of(found)) not in SCALARS or not likeness_test(old)(constant_of(now))
