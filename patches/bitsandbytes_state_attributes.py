"""A 4-bit layer asks its `QuantState` for an optional attribute. Torch 2.4 refuses, as it has a `__getattr__`."""

import bitsandbytes.functional as F
import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    state, x = F.QuantState(torch.ones(1)), torch.ones(2)
    compiled = torch.compile(lambda x: x * getattr(state, "factor", 2), backend="eager", fullgraph=True)
    assert compiled(x).tolist() == [2, 2]
    state.factor = 3
    assert compiled(x).tolist() == [3, 3]


if __name__ == "__main__":
    main()
