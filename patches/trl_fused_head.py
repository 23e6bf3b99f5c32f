"""TRL's trainers score tokens with a function that loops over the vocabulary and writes into slices of one buffer."""

import torch
from trl.trainer import utils

import dynamo_subclass_fix  # noqa: F401


def main():
    hidden, head, targets = torch.randn(5, 8, requires_grad=True), torch.randn(12, 8), torch.arange(5)

    def loss(hidden):
        scores = utils._ChunkedLogProbFunction.apply(hidden, head, None, targets, 1.0, 8, None, 1.0, (), None, None)
        return scores[0].sum()

    losses = torch.compile(loss, backend="aot_eager", fullgraph=True)(hidden), loss(hidden)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, hidden)) for each in losses))


if __name__ == "__main__":
    main()
