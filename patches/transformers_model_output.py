"""Dynamo cannot build a model's result unless something happens to have imported `transformers.file_utils`."""

import sys

import torch
from transformers.modeling_outputs import BaseModelOutput

import dynamo_subclass_fix  # noqa: F401


def main():
    def forward(x):
        return BaseModelOutput(last_hidden_state=x + 1)

    sys.modules.pop("transformers.file_utils", None)  # As in a program that has not imported peft.
    result = torch.compile(forward, backend="aot_eager", fullgraph=True)(torch.zeros(2))
    assert torch.equal(result.last_hidden_state, torch.ones(2))


if __name__ == "__main__":
    main()
