"""A small real program that only compiles to one graph if subclasses are traced."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class ScaledWeight(torch.nn.Parameter):
    scale: float

    def dequantize(self) -> Tensor:
        return self.t() * self.scale


def _layer(weight: ScaledWeight, x: Tensor) -> Tensor:
    return torch.relu(x @ weight.dequantize())


def _results(layer: Callable[..., Tensor]) -> list[Tensor]:
    weight = ScaledWeight(torch.linspace(-1, 1, 12).reshape(3, 4))
    results = []
    for weight.scale in (0.5, -2.0):  # A graph that outlives a change of the attribute would be wrong.
        output = layer(weight, torch.linspace(-2, 3, 8).reshape(2, 4))
        results += [output.detach(), *torch.autograd.grad(output.sum(), weight)]
    return results


def check_a_subclass_compiles(backend: str) -> None:
    """Raises unless the outputs and gradients are eager's, and came from a graph."""
    graphs = []

    def counting(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.testing.assert_close(_results(torch.compile(_layer, backend=counting, fullgraph=True)), _results(_layer))
    if not graphs:
        raise AssertionError("nothing was compiled: the compiler is switched off, or hides its errors")
