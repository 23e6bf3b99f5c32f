"""What `opaque` adds to a call, in CPU time: the median of interleaved rounds."""

import statistics
import time

import torch

from dynamo_subclass_fix import opaque


def kernel(x, out, factor=2.0):
    pass


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def kernel(self, x, out, factor=2.0):
        pass

    opaque_kernel = opaque(kernel, mutates="out")


def microseconds(function, calls):
    x, out = torch.ones(4), torch.ones(4)
    start = time.process_time()
    for _ in range(calls):
        function(x, out, factor=3.0)
    return (time.process_time() - start) / calls * 1e6


def added(function, baseline, calls):
    microseconds(function, 20), microseconds(baseline, 20)
    return statistics.median(microseconds(function, calls) - microseconds(baseline, calls) for _ in range(15))


def main():
    decorated, layer = opaque(kernel, mutates="out"), Layer()
    print(f"torch {torch.__version__}")
    print(f"eager function: {added(decorated, kernel, 10_000):.2f} µs")
    print(f"eager method:   {added(layer.opaque_kernel, layer.kernel, 10_000):.2f} µs")
    add = opaque(lambda x, y: x + y, like=lambda x, y: torch.empty_like(x), pure=True)
    compiled = torch.compile(lambda x, out, factor: add(x, out), backend="aot_eager", fullgraph=True)
    builtin = torch.compile(lambda x, out, factor: x + out, backend="aot_eager", fullgraph=True)
    print(f"compiled, beyond a built-in operator: {added(compiled, builtin, 200):.0f} µs")


if __name__ == "__main__":
    main()
