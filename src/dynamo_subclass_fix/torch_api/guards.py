"""Guards that Dynamo lacks, or spells differently from release to release."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard, make_dupe_guard
from torch._dynamo.source import AttrSource, Source
from torch._guards import Guard

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.sources import guard_helpers, name_of_source

Check = Callable[[Any], bool]
#: How the names start of the lists in which a `GuardBuilder` has the tensors that must be distinct objects.
_DISTINCT = "tensor_check" if RELEASE < (2, 6) else "no_tensor_aliasing"


def distinct_tensors(builder: GuardBuilder) -> list[tuple[str, Any]]:
    """The name and the guard manager of each."""
    return list(zip(getattr(builder, f"{_DISTINCT}_names"), getattr(builder, f"{_DISTINCT}_guard_managers")))


def guard_type(source: Source) -> None:
    install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))


def guard_identity(source: Source) -> None:
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def guard_class_identity(source: Source) -> None:
    install_guard(source.make_guard(getattr(GuardBuilder, "ID_MATCH" if RELEASE < (2, 10) else "CLASS_MATCH")))


def guard_same_object(source: Source, other: Source) -> None:
    if check := make_dupe_guard(source, other):
        install_guard(source.make_guard(check))


def guard_instance_entry(source: Source, name: str, present: bool) -> None:
    """Guard that `name` is, or is not, in the object's `__dict__`. Other entries are free to differ."""
    if RELEASE < (2, 12):
        check = functools.partial(GuardBuilder.DICT_CONTAINS, key=name, invert=not present)
    else:
        check = functools.partial(getattr(GuardBuilder, "DICT_CONTAINS" if present else "DICT_NOT_CONTAINS"), key=name)
    install_guard(AttrSource(source, "__dict__").make_guard(check))


def add_check(builder: GuardBuilder, guard: Guard, check: Check, text: str) -> None:
    stack = [] if RELEASE < (2, 11) else [guard.user_stack]
    builder.get_guard_manager(guard).add_lambda_guard(check, [text], *stack)


def guarded_value(builder: Any, guard: Guard) -> Any:
    return builder.get(guard.name if RELEASE < (2, 10) else guard)


def _install_own(source: Source, build: Callable[[GuardBuilder, Guard], None]) -> None:
    if RELEASE < (2, 6) and not torch._dynamo.config.enable_cpp_guard_manager:
        break_graph(Cause.GUARD_MANAGER, "a tensor subclass needs Dynamo's guard manager")
    install_guard(source.make_guard(build))


def guard_with(source: Source, check: Check, describe: Callable[[str], str]) -> None:
    """Guard on `check(value)`. `describe` gets the value's name, once tracing is over, for recompilation logs."""

    def SUBCLASS_CHECK(builder: GuardBuilder, guard: Guard) -> None:
        add_check(builder, guard, check, describe(guard.name))

    _install_own(source, SUBCLASS_CHECK)


def guard_together(sources: Sequence[Source], check: Callable[..., bool], text: str) -> None:
    """Guard on `check(*values)`, once every other guard has passed and so each source is known to lead somewhere."""
    code = f"___check(({''.join(f'{name_of_source(source)}, ' for source in sources)}))"

    def SUBCLASS_RELATION(builder: GuardBuilder, guard: Guard) -> None:
        names = {**guard_helpers(), "___check": lambda values: check(*values)}
        builder.add_python_lambda_leaf_guard_to_root([code], [text], names)

    _install_own(sources[0], SUBCLASS_RELATION)


def guard_tensor(source: Source) -> None:
    """Dynamo's own tensor guard, built without firing `__torch_function__`."""

    def SUBCLASS_TENSOR_MATCH(builder: GuardBuilder, guard: Guard) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            builder.TENSOR_MATCH(guard)

    install_guard(source.make_guard(SUBCLASS_TENSOR_MATCH))


def guard_tensor_without_python(source: Source, tensor: torch.Tensor, fake: torch.Tensor) -> None:
    """The same checks, but neither building nor running them reads a Python attribute of the tensor."""
    reference = weakref.ref(tensor)
    sizes, strides = ([n if isinstance(n, int) else None for n in dims] for dims in (fake.size(), fake.stride()))
    facts = f"{type(tensor).__name__}, {fake.dtype}, {fake.device}, requires_grad={fake.requires_grad}"

    def SUBCLASS_TENSOR_MATCH(builder: GuardBuilder, guard: Guard) -> None:
        make_checks = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
        checks = make_checks(reference(), dynamic_dims_sizes=[sizes], dynamic_dims_strides=[strides])
        add_check(builder, guard, checks.check, f"check_tensor({guard.name}, {facts}, size={sizes}, stride={strides})")
        getattr(builder, f"{_DISTINCT}_names").append(guard.name)
        getattr(builder, f"{_DISTINCT}_guard_managers").append(builder.get_guard_manager(guard))
        getattr(builder, f"{_DISTINCT}_sources", []).append(guard.originating_source)

    _install_own(source, SUBCLASS_TENSOR_MATCH)
