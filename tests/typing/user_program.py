"""What a user's type checker must make of the public names. It is checked and never run.

`assert_type` marks what is right. Each ignore marks a mistake, and is itself an error if the mistake goes unnoticed.
"""

from __future__ import annotations

import copy
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import assert_type

import dynamo_subclass_fix
from dynamo_subclass_fix import TraceableTensor, opaque, watch
from dynamo_subclass_fix.diagnosis import Report

x = torch.ones(4)


@opaque(like=lambda x, factor=2.0: torch.empty_like(x))
def scale(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


@opaque
def log(x: Tensor) -> None: ...


class Layer(torch.nn.Module):
    @opaque(mutates=["out"], capturable=True)
    def fill(self, out: Tensor, *, value: int) -> None: ...

    @staticmethod
    @opaque(like=lambda x: (x, x))
    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x


def opaque_keeps_the_signature() -> None:
    assert_type(scale(x, factor=3.0), Tensor)
    assert_type(Layer.halves(x), tuple[Tensor, Tensor])
    Layer().fill(x, value=1)
    scale(x, factor="3")  # type: ignore[arg-type]
    log()  # type: ignore[call-arg]
    Layer().fill(x)  # type: ignore[call-arg]
    opaque(mutate="out")  # type: ignore[call-overload]
    opaque(capturable="yes")  # type: ignore[call-overload]


class Scaled(TraceableTensor):
    codes: Tensor
    factor: float = 1.0
    bits: ClassVar[int] = 8

    def dense(self) -> Tensor:
        return self.codes * self.factor


class Shifted(Scaled):
    shift: Tensor | None = None


@Scaled.implements(torch.nn.functional.linear, torch.ops.aten.mm)
def product(x: Tensor, weight: Scaled) -> Tensor:
    return x @ weight.dense().T


def fields_make_the_constructor() -> None:
    assert_type(Scaled(x), Scaled)
    assert_type(Shifted(x, 2.0, shift=x), Shifted)
    assert_type(Shifted(x).factor, float)
    Scaled()  # type: ignore[call-arg]
    Scaled(x, factor="2")  # type: ignore[arg-type]
    Scaled(x, shift=x)  # type: ignore[call-arg]
    Scaled(x, bits=4)  # type: ignore[call-arg]


def an_instance_is_a_tensor(weight: Shifted) -> None:
    assert_type(weight == weight, Tensor)
    assert_type(weight < x, Tensor)
    assert_type({weight}, set[Shifted])
    assert_type(copy.deepcopy(weight), Shifted)
    torch.nn.Parameter(weight)


def methods_are_typed(weight: Shifted) -> None:
    assert_type(weight.replace(factor=2.0), Shifted)
    assert_type(weight.dense(), Tensor)
    assert_type(product(x, weight), Tensor)
    assert_type(TraceableTensor.adopt(torch.nn.Parameter), type[torch.nn.Parameter])
    product(x, x)  # type: ignore[arg-type]
    Scaled.implements("linear")  # type: ignore[arg-type]
    weight.dence()  # type: ignore[attr-defined]


def watch_gives_a_report() -> None:
    with watch() as report:
        assert_type(report, Report)
    assert_type(report.one_graph, bool)


def a_misspelt_name_is_an_error() -> None:
    from dynamo_subclass_fix import TracableTensor  # type: ignore[attr-defined]  # noqa: F401

    dynamo_subclass_fix.opaqe  # type: ignore[attr-defined]
