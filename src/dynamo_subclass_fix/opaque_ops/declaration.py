"""What the user declared about a function, the mistakes in that, and the names by which graphs refer to objects."""

from __future__ import annotations

import dis
import inspect
import re
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from dynamo_subclass_fix.opaque_ops.containers import items_within

Hook = Callable[..., object]
_declarations: weakref.WeakValueDictionary[str, Declaration] = weakref.WeakValueDictionary()
#: For each kind, a way to get each object that has a token.
_objects: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)
_stems: Counter[str] = Counter()
_GONE = "dynamo_subclass_fix: compiled code needs {}, which has been freed. Keep it until the backward pass has run."
_lock = threading.RLock()


class Declaration:
    def __init__(
        self,
        function: Hook,
        like: Hook | None,
        mutates: Iterable[str],
        backward: Hook | None,
        capturable: bool,
        pure: bool,
    ) -> None:
        self.function, self.like, self.backward = function, like, backward
        self.capturable, self.pure = capturable, pure
        #: What must live as long as this does, and no longer, by any key.
        self.owned: dict[object, Any] = {}
        #: Gives the `Surroundings` of the graph that is being compiled, if there is one.
        self.surroundings: Callable[[], Any] = lambda: None
        self.title = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        for role, value in (("like", like), ("backward", backward)):
            if value is not None and not callable(value):
                raise TypeError(self.says(f"`{role}` must be a function, not {type(value).__name__}."))
        for option, flag in (("capturable", capturable), ("pure", pure)):
            if not isinstance(flag, bool):
                raise TypeError(self.says(f"`{option}` must be True or False, not {flag!r}."))

        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        self.keyword_only = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.is_method = self.positional[:1] in (("self",), ("cls",))
        self._rest = {p.kind: p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

        self.mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        for name in self.mutates:
            if name not in self.signature.parameters:
                known = ", ".join(self.signature.parameters)
                raise ValueError(self.says(f"`mutates` names {name!r}. Use the names of its parameters: {known}."))
        self.name = _enrol(self)

    def __repr__(self) -> str:
        """Part of the key that disk caches see, so it holds no address."""
        return self.name

    def says(self, problem: str) -> str:
        return f"dynamo_subclass_fix: opaque function `{self.title}`: {problem}"

    def parameter_at(self, place: int | str) -> str:
        """The parameter that receives the argument at this position, or with this keyword."""
        if isinstance(place, str):
            named = place in self.positional or place in self.keyword_only
            return place if named else self._rest[inspect.Parameter.VAR_KEYWORD]
        return self.positional[place] if place < len(self.positional) else self._rest[inspect.Parameter.VAR_POSITIONAL]

    def may_return_a_value(self) -> bool:
        """False if every `return` in the function's own code is of `None`."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        steps = list(dis.get_instructions(code)) if code else []
        returned = [step for step in steps if step.opname == "RETURN_CONST"]
        returned += [before for before, step in zip(steps, steps[1:]) if step.opname == "RETURN_VALUE"]
        return any(step.argval is not None or "CONST" not in step.opname for step in returned)

    def missing_like(self) -> TypeError:
        return TypeError(
            self.says(
                "it returns a value, so it needs `like=`: a function of the same arguments that returns empty "
                "tensors shaped like the results. If it has no result, remove its `return`."
            )
        )

    def disagrees_with_like(self, found: str, promised: str) -> RuntimeError:
        return RuntimeError(self.says(f"it returned {found} where `like` gives {promised}. Correct `like`."))

    def check_gradient_can_flow(self, tracked: Sequence[str], has_float_result: bool, writes_floats: bool) -> None:
        """`tracked` names the arguments and attributes that require a gradient, with gradients enabled."""
        without = "If no gradient is wanted, detach it or call under `torch.no_grad()`."
        for label in tracked:
            if label.partition(".")[0] in self.mutates:
                problem = f"it writes to `{label}`, which requires a gradient. Return a new tensor instead."
            elif not (has_float_result or writes_floats):
                continue
            elif "." in label:
                problem = f"`{label}` requires a gradient, which only arguments get. Pass it, and give `backward=`."
            elif self.backward is None:
                problem = f"`{label}` requires a gradient. Give `backward=`, or call it in an `autograd.Function`."
            elif not has_float_result:
                problem = f"`{label}` requires a gradient, which flows through new results only. Return a new tensor."
            else:
                continue
            raise RuntimeError(self.says(f"{problem} {without}"))

    def gradients_from(self, returned: object, count: int) -> list[torch.Tensor | None]:
        """What `backward` returned, as one entry for each of the `count` tensor arguments."""
        gradients = items_within(returned)
        if len(gradients) != count or not all(g is None or isinstance(g, torch.Tensor) for g in gradients):
            found = ", ".join(type(gradient).__name__ for gradient in gradients)
            remedy = f"Return a tensor or None for each tensor argument, {count} in all."
            raise RuntimeError(self.says(f"`backward` returned ({found}). {remedy}"))
        return gradients


def is_differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _enrol(declaration: Declaration) -> str:
    """Give a name that is unique in this process, and the same in the next run of the program."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", declaration.title).strip("_0123456789") or "kernel"
    with _lock:
        _stems[stem] += 1
        name = f"{stem}_{_stems[stem]}"
        _declarations[name] = declaration
    return name


def declaration_of(name: str) -> Declaration:
    if (declaration := _declarations.get(name)) is None:
        raise ReferenceError(_GONE.format(f"the opaque function `{name.rpartition('_')[0]}`"))
    return declaration


def token_for(value: object, is_equivalent: Callable[[object], bool] | None = None) -> str:
    """A name for an object that cannot be written into a graph. It holds no address, so disk caches stay valid.

    An object that stands for all its equivalents is kept. Any other is the program's to keep, where Python allows that.
    """
    kind = value.__qualname__ if isinstance(value, type) else type(value).__qualname__
    is_weak = is_equivalent is None and type(value).__weakrefoffset__ != 0
    with _lock:
        getters = _objects[kind]
        for number, get in enumerate(getters):
            if isinstance(get, weakref.ref) == is_weak and (get() is value or (is_equivalent and is_equivalent(get()))):
                return f"{kind}#{number}"
        getters.append(weakref.ref(value) if is_weak else lambda: value)
        return f"{kind}#{len(getters) - 1}"


def object_of(token: str) -> Any:
    kind, _, number = token.rpartition("#")
    get = _objects[kind][int(number)]
    if (value := get()) is None and isinstance(get, weakref.ref):
        raise ReferenceError(_GONE.format(f"a {kind} that an opaque function was given"))
    return value
