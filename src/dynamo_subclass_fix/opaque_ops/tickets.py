"""A checkpoint repeats a call in the backward pass, where eager gives it the random numbers of the first time.

A ticket is a tensor that is made outside the checkpoint, so both runs get the same one. The first run stores the state
of the generators in it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dynamo_subclass_fix.torch_api.operators import define_operator

#: One byte that tells whether it is stamped, the CPU's generator, and room for those of the GPUs.
_SIZE = 1 + torch.get_rng_state().numel() + 1024


def _make(site: int, device: torch.device | None = None) -> Tensor:
    return torch.arange(_SIZE, device=device or "cpu").to(torch.uint8)  # Equal values would become a constant.


_ticket = define_operator("ticket", "(int site, *, Device? device=None) -> Tensor", _make, _make)


def new_ticket(site: int) -> Tensor:
    return _ticket(site)


@torch.fx.node.has_side_effect
def bypass_cache(site: int) -> None:
    """AOTAutograd's disk cache passes over any graph that calls a function which it does not know."""


@contextlib.contextmanager
def same_random_numbers(ticket: Tensor, tensors: Sequence[Tensor]) -> Iterator[None]:
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    states = [generator.get_state() for generator in generators]
    sizes = [state.numel() for state in states]
    memory = ticket.data  # Autograd has saved the ticket, and must not count this write.
    stored = memory[1 : 1 + sum(sizes)]
    if not memory[0]:
        memory[0] = 1
        stored.copy_(torch.cat(states))
        yield
        return
    for generator, state in zip(generators, stored.split(sizes)):
        generator.set_state(state.clone())
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
