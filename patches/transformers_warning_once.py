"""transformers' `logger.warning_once` splits a model's graph, and sends a checkpointed layer to eager."""

import logging.handlers

import torch
from torch.utils.checkpoint import checkpoint
from transformers.utils import logging as transformers_logging

import dynamo_subclass_fix  # noqa: F401


def main():
    logger = transformers_logging.get_logger("reproducer")
    logger.handlers = [heard := logging.handlers.BufferingHandler(capacity=10)]
    logger.warning_once.cache_clear()
    graphs = []

    def layer(x):
        logger.warning_once("in the layer")
        return x.sin()

    def model(x):
        x = x * 2
        logger.warning_once("in the model")
        return checkpoint(layer, x, use_reentrant=False).sum()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        compiled(torch.ones(2, requires_grad=True)).backward()
    assert [record.getMessage() for record in heard.buffer] == ["in the model", "in the layer"]
    assert len(graphs) == 1, f"a graph break at logger.warning_once: {len(graphs)} graphs"


if __name__ == "__main__":
    main()
