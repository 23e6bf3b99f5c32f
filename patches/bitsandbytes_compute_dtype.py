"""A 4-bit layer stores its compute dtype during its first call, so the second call is compiled again."""

import bitsandbytes as bnb
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: layer(x), backend=count, fullgraph=True)
    for _ in range(2):
        compiled(torch.randn(2, 64))
    assert len(graphs) == 1, f"compiled {len(graphs)} times"
    assert layer.compute_dtype == torch.float32


if __name__ == "__main__":
    main()
