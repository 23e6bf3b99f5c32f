"""A layer with functions from the `kernels` package writes to a global, which a checkpointed region may not do."""

import kernels
import torch
import transformers  # noqa: F401 - its patch traces how a layer finds such a function, up to torch 2.6
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix  # noqa: F401


def main():
    @kernels.use_kernel_forward_from_hub("Sine")
    def sine(x):
        return x.sin()

    @kernels.use_kernelized_func(sine)
    class Layer(torch.nn.Module):
        def forward(self, x):
            return sine(x)

    layer, x = Layer(), torch.randn(4, requires_grad=True)

    def forward(x):
        return checkpoint(layer, x, use_reentrant=False)

    torch.compile(forward, backend="aot_eager", fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


if __name__ == "__main__":
    main()
