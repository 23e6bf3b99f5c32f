"""Laws on views and in-place writes. A class may refuse either; it may not accept one and lose it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.observing import Picture, content, difference, distance, only_data, picture
from dynamo_subclass_fix.testing.programs import Program, Raised, Step, attempt
from dynamo_subclass_fix.testing.subject import Case


class Write(NamedTuple):
    text: str
    #: Both take the target and another instance.
    in_place: Callable[[Tensor, Tensor], Tensor]
    out_of_place: Callable[[Tensor, Tensor], Tensor]


HALVE = Write("mul_(0.5)", lambda x, other: x.mul_(0.5), lambda x, other: x * 0.5)
WRITES = (
    HALVE,
    Write("copy_(other)", lambda x, other: x.copy_(other), lambda x, other: other),
    Write("zero_()", lambda x, other: x.zero_(), lambda x, other: x * 0),
    Write("add_(x, alpha=-0.5)", lambda x, other: x.add_(x, alpha=-0.5), lambda x, other: x.add(x, alpha=-0.5)),
)
_VIEWS = ("x.transpose(0, -1)", "x.t()", "x[0]", "x[1:]", "x.view(-1)", "x.unsqueeze(0)", "x.detach()")


def try_write(write: Write, target: Tensor, other: Tensor) -> bool:
    with torch.no_grad():
        return not isinstance(attempt(write.in_place, target, other), Raised)


@law(
    "A view sees writes to its base, and a write to a view reaches the base or raises.",
    cure="Build a view from views of the inner tensors, never from copies or dense values, and write into the inner "
    "tensors without rebinding them. Raise for a view that you cannot make.",
    plain_cure="Have your overrides return views of the tensor itself, never of a copy, or raise.",
    examples=10,
)
def views_alias(case: Case) -> None:
    other, checked = case.another().make(), False
    for text in _VIEWS:
        take_view = Program((Step(text),)).function()
        for write in WRITES[:2]:
            x = case.make()
            view = attempt(take_view, x)
            if isinstance(view, Raised):
                break
            if try_write(write, x, other):
                checked = True
                if seen := _values_differ(view, take_view(x)):
                    raise Broken(f"view = {text} does not see x.{write.text}: {seen}")
        else:
            x = case.make()
            view = take_view(x)
            if try_write(HALVE, view, other):
                checked = True
                if seen := _values_differ(take_view(x), view):
                    raise Broken(f"{text}.{HALVE.text} does not reach x: {seen}")
    if not checked:
        raise NotApplicable("it supports no write that a view could miss")


def _values_differ(got: Tensor, want: Tensor) -> str | None:
    return difference(only_data(picture(got, "view")), only_data(picture(want, "view")))


@law(
    "An in-place operator changes the tensor as its out-of-place twin would, in every inner tensor, or raises.",
    cure="Apply the write to each inner tensor that it concerns. A fallback that computes on dense values must "
    "refuse operators whose schema `is_mutable`.",
    plain_cure="Have your overrides pass a write on to the tensor itself, or raise.",
    examples=15,
)
def writes_land(case: Case) -> None:
    other, checked = case.another().make(), False
    for write in WRITES:
        x, untouched = case.make(), case.make()
        if not try_write(write, x, other):
            continue
        checked = True
        with torch.no_grad():
            twin = attempt(write.out_of_place, case.make(), other)
        _check_values(write, content(untouched), content(x), twin, content(other))
        model = case.make(scaled_by=0.5) if write is HALVE and type(twin) is not type(x) else twin
        if type(model) is type(x):
            _check_every_inner_tensor(write, picture(untouched), picture(x), picture(model))
    if not checked:
        raise NotApplicable("it supports no in-place write")


def _check_values(write: Write, before: list[Tensor], after: list[Tensor], twin: object, other: list[Tensor]) -> None:
    expected = content(twin) if isinstance(twin, Tensor) else []
    if len(expected) != len(before):
        expected = [write.out_of_place(old, theirs) for old, theirs in zip(before, other)]
    for index, (old, new, want) in enumerate(zip(before, after, expected)):
        # Storage may be lossy, so it is enough that the values end nearer the result than the start.
        if old.shape == want.shape and distance(new, want) > 0.6 * distance(old, want) > 0:
            which = f" {index + 1} of the {len(before)} that x stands for" if len(before) > 1 else ""
            outcome = "unchanged" if distance(new, old) == 0 else f"off by up to {distance(new, want):.3g}"
            raise Broken(f"after x.{write.text}, the tensor{which} is {outcome}")


def _check_every_inner_tensor(write: Write, before: Picture, after: Picture, model: Picture) -> None:
    """If some inner tensors became the model's, the class stores the result as the model does, so all must."""

    def same(first: Picture, second: Picture, where: str) -> bool:
        return difference({where: first.get(where)}, {where: second.get(where)}) is None

    due = [where for where in only_data(model) if where in only_data(before) and not same(model, before, where)]
    stale = [where for where in due if same(after, before, where)]
    if stale and (any(same(after, model, where) for where in due) or difference(after, before) is None):
        raise Broken(f"x.{write.text} leaves {stale[0]} as it was")
