"""Train through a C function, called with ctypes, in one graph. Needs gcc."""

import ctypes
import subprocess
import tempfile

import torch

from dynamo_subclass_fix import opaque

SOURCE = """
void cube(const float *x, float *out, long count) {
    for (long i = 0; i < count; i++) out[i] = x[i] * x[i] * x[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/cube.so"], input=SOURCE.encode(), check=True
    )
    library = ctypes.CDLL(f"{folder}/cube.so")
library.cube.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


@opaque(like=lambda x: x.new_empty(x.shape), backward=lambda grads, outputs, x: grads[0] * 3 * x * x)
def cube(x):
    x = x.contiguous()
    out = x.new_empty(x.shape)
    library.cube(x.data_ptr(), out.data_ptr(), x.numel())
    return out


def main():
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(x):
        return cube(layer(x)).mean()

    (gradient,) = torch.autograd.grad(loss(x), layer.weight)
    (expected,) = torch.autograd.grad(layer(x).pow(3).mean(), layer.weight)
    torch.testing.assert_close(gradient, expected)
    print("One graph, and the gradient of x ** 3.")


if __name__ == "__main__":
    main()
