"""Backward recomputes from a buffer that forward has since overwritten, and gets a wrong gradient or raises."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import dynamo_subclass_fix  # noqa: F401


def main():
    def scale(x, average):
        y = x * (average + 1)
        average.mul_(3)
        return y

    # Inductor's way of splitting forward from backward, without its code generation.
    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    x = torch.ones(2, requires_grad=True)
    torch.compile(scale, backend=backend, fullgraph=True)(x, torch.ones(2)).sum().backward()
    assert x.grad.tolist() == [2, 2], f"wrong gradients under Inductor: {x.grad}"


if __name__ == "__main__":
    main()
