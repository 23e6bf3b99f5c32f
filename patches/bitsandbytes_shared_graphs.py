"""A 4-bit layer changes itself during its first call, so a graph serves either fresh layers or used ones."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    layers = [bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu") for _ in range(3)]
    compiled = torch.compile(lambda layer, x: layer(x), backend=backend)
    settings = {"inline_inbuilt_nn_modules": True} if torch.__version__ < "2.5" else {}
    with torch._dynamo.config.patch(settings):
        for layer in layers * 2:
            compiled(layer, torch.randn(2, 64))
    assert len(graphs) == 1, "a block of fresh quantised layers is compiled again"


if __name__ == "__main__":
    main()
