"""safetensors asks a wrapper for the address of its data, which it has none of."""

import safetensors.torch
import torch

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    weight = Int8Weight(torch.ones(2, 2, dtype=torch.int8), torch.tensor([0.5]))
    loaded = safetensors.torch.load(safetensors.torch.save({"weight": weight}))["weight"]
    assert torch.equal(loaded.codes, weight.codes)


if __name__ == "__main__":
    main()
