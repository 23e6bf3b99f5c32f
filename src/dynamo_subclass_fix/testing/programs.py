"""Samples, which are recipes for plain tensors, and short programs over one tensor."""

from __future__ import annotations

import itertools
import linecache
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
LAYOUTS = ("contiguous", "transposed", "offset", "strided")
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Step(NamedTuple):
    #: An expression in `{x}`, and perhaps a plain operand `{p}`.
    template: str
    operand_shape: Callable[[Shape], Shape] | None = None
    writes: bool = False

    def __str__(self) -> str:
        return self.template.format(x="x", p="p")


WRITE = Step("{x}.mul_(0.5)", writes=True)
STEPS = (
    Step("{x} * 2"),
    Step("F.linear({p}, {x})", lambda shape: (3, shape[-1])),
    Step("{x} + {p}", lambda shape: shape),
    Step("{x} @ {p}", lambda shape: (shape[-1], 3)),
    Step("{x}.sin()"),
    Step("{x} * {x}"),
    Step("{x}.sum(-1)"),
    Step("torch.cat([{x}, {x}])"),
    Step("{x}.clone()"),
    Step("{x}.detach()"),
    Step("{x}.to(torch.float64)"),
    Step("{x}.t()"),
    Step("{x}[1:]"),
    Step("{x}.reshape(-1)"),
    WRITE,
)


class Program(NamedTuple):
    """Steps applied in turn, or each to the input if `side_by_side`. As source text, a failing one can be pasted."""

    steps: tuple[Step, ...]
    side_by_side: bool = False

    def source(self) -> str:
        operands, lines = [], []
        for index, step in enumerate(self.steps):
            operands += [f"p{index}"] if step.operand_shape else []
            argument = "x" if self.side_by_side or index == 0 else f"y{index - 1}"
            lines.append(f"    y{index} = {step.template.format(x=argument, p=f'p{index}')}")
        results = [f"y{index}" for index in range(len(self.steps))] or ["x"]
        returned = ", ".join(results if self.side_by_side else results[-1:])
        return "\n".join([f"def program({', '.join(['x', *operands])}):", *lines, f"    return {returned}"])

    def function(self) -> Callable[..., Any]:
        """A new function each time, so that Dynamo remembers nothing of it."""
        return _define(self.source())

    def loss_function(self) -> Callable[..., Any]:
        """Returns the sum of each result. Torch would have to guess the class of a gradient from outside the graph."""
        body, _, returned = self.source().rpartition("return ")
        return _define(f"{body}return [{', '.join(f'{name}.sum()' for name in returned.split(', '))}]")

    def fit(self, tensor: Tensor) -> tuple[Program, list[Tensor]]:
        """The steps that this tensor supports eagerly, and their plain operands. It may write to the tensor."""
        steps: list[Step] = []
        operands: list[Tensor] = []
        for step in self.steps:
            operand = _operand_for(step, tensor, seed=len(steps))
            result = attempt(Program((step,)).function(), tensor, *operand)
            if isinstance(result, Tensor):
                steps.append(step)
                operands += operand
                tensor = tensor if self.side_by_side else result
        return Program(tuple(steps), self.side_by_side), operands


#: One graph that tries every way to read the tensor.
EVERY_READ = Program(tuple(step for step in STEPS if not step.writes), side_by_side=True)


def _define(source: str) -> Callable[..., Any]:
    # Dynamo runs every function without a source file through one shared frame, whose cache would soon be full.
    filename = f"<program {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["program"]


def _operand_for(step: Step, tensor: Tensor, seed: int) -> Sequence[Tensor]:
    if step.operand_shape is None or tensor.dim() == 0:
        return []
    return [Sample(step.operand_shape(tuple(tensor.shape)), tensor.dtype, seed=seed).build().to(tensor.device)]


class Raised(NamedTuple):
    error: Exception


def attempt(function: Callable[..., Any], *args: object) -> Any:
    """The result, or a `Raised`. No law says which operators a class must support, nor how it declines one."""
    try:
        return function(*args)
    except Exception as error:  # noqa: BLE001 - handed to the caller
        return Raised(error)


def smallest_first(shapes: Iterable[Shape]) -> list[Shape]:
    return sorted(set(shapes), key=lambda shape: (math.prod(shape), shape))


def shapes_up_to(elements: int, most_dims: int) -> list[Shape]:
    """Small lengths of every parity, and the powers of two that blocked formats need."""
    lengths = (1, 2, 3, 4, 5, 6, 8, 16, 32, 64, 128, 256)
    every = (shape for dims in range(1, most_dims + 1) for shape in itertools.product(lengths, repeat=dims))
    return smallest_first(shape for shape in every if math.prod(shape) <= elements)


class Sample(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    seed: int = 0

    def build(self) -> Tensor:
        """A new tensor each time. Samples that differ only in their seeds differ in magnitude too."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.randn(self.shape, generator=generator) * (1 + self.seed % 3)
        if self.dtype == torch.bool:
            values = noise > 0
        elif self.dtype.is_complex:
            values = torch.complex(noise, torch.randn(self.shape, generator=generator)).to(self.dtype)
        elif self.dtype.is_floating_point:
            values = noise.to(self.dtype)
        else:
            values = (noise * 8 if self.dtype.is_signed else noise.abs() * 8).to(self.dtype)
        return self._empty().copy_(values).detach()

    def _empty(self) -> Tensor:
        shape, dtype = self.shape, self.dtype
        if self.layout == "transposed":
            return torch.zeros(shape[::-1], dtype=dtype).permute(tuple(reversed(range(len(shape)))))
        if self.layout == "offset":
            return torch.zeros((2, *shape), dtype=dtype)[1]
        if self.layout == "strided":
            return torch.zeros((*shape, 2), dtype=dtype)[..., 0]
        return torch.zeros(shape, dtype=dtype)
