"""Finding a name in a class's MRO, with a guard that later calls would find the same."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch._dynamo.variables import DeletedVariable, VariableTracker

from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.trackers import Translator, pin
from dynamo_subclass_fix.tracing.classes import MISSING, TORCH_BASES, find_in_mro
from dynamo_subclass_fix.tracing.state import state_of

_ANY_DATA = object()


class Member(NamedTuple):
    """A class attribute as it is stored, before any descriptor binds it."""

    raw: Any
    owner: type
    name: str
    #: Its new value, if the traced code has assigned it.
    assigned: VariableTracker | None = None

    @property
    def is_torchs(self) -> bool:
        return self.owner in TORCH_BASES

    @property
    def is_data_descriptor(self) -> bool:
        return any(find_in_mro(type(self.raw), name) is not MISSING for name in ("__set__", "__delete__"))


def is_descriptor(kind: type) -> bool:
    return find_in_mro(kind, "__get__") is not MISSING


class NamespaceGuard:
    """One guard for all that was read from one class, however many instances there are."""

    def __init__(self, tx: Translator, cls: type) -> None:
        self.namespace = vars(cls)
        self.absent: set[str] = set()
        self.present: dict[str, object] = {}
        guard_with(pin(tx, cls), self.holds, lambda _: self.describe(cls))

    def expect(self, name: str) -> None:
        raw = self.namespace.get(name, MISSING)
        if raw is MISSING:
            self.absent.add(name)
        else:
            # Data is guarded by value, and only if the program uses the value.
            self.present[name] = raw if is_descriptor(type(raw)) or name.startswith("__") else _ANY_DATA

    def holds(self, _: type) -> bool:
        namespace = self.namespace
        for name, raw in self.present.items():
            if namespace.get(name, MISSING) is not raw and (raw is not _ANY_DATA or name not in namespace):
                return False
        return namespace.keys().isdisjoint(self.absent)

    def describe(self, cls: type) -> str:
        return f"class {cls.__name__} has the same {', '.join(sorted((*self.present, *self.absent)))}"


def find_member(tx: Translator, cls: type, name: str, after: type | None = None) -> Member | None:
    """What `cls` has under `name`; with `after`, what `super(after, cls)` has."""
    state = state_of(tx.output)
    for base in cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__:
        if base not in TORCH_BASES:
            assigned = _assigned(tx, base, name)
            if assigned is None:
                continue
            if assigned is not MISSING:
                return Member(None, base, name, assigned)
            if base not in state.class_guards:
                state.class_guards[base] = NamespaceGuard(tx, base)
            state.class_guards[base].expect(name)
        if name in vars(base):
            return Member(vars(base)[name], base, name)
    return None


def _assigned(tx: Translator, cls: type, name: str) -> Any:
    """The tracker that traced code has assigned to `cls.name`, None if it deleted that, or MISSING."""
    effects = tx.output.side_effects
    if cls in effects and effects.has_pending_mutation(effects[cls]):  # a mixin, whose writes torch records
        try:
            value = effects.load_attr(effects[cls], name, deleted_ok=True)
        except KeyError:
            return MISSING
        return None if isinstance(value, DeletedVariable) else value
    return state_of(tx.output).class_writes.get((cls, name), MISSING)


def is_overridden(tx: Translator, cls: type, name: str) -> bool:
    member = find_member(tx, cls, name)
    return member is not None and not member.is_torchs


def is_assigned_in_a_class(tx: Translator, cls: type, name: str) -> bool:
    """Whether traced code has set or deleted the name on the class or a base. Asking adds no guard."""
    return any(_assigned(tx, base, name) is not MISSING for base in cls.__mro__ if base not in TORCH_BASES)
