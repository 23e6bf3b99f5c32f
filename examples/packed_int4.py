"""A frozen weight at four bits a value, in a model that compiles to one graph."""

import torch
from torch import nn

from dynamo_subclass_fix import TraceableTensor


class Int4Weight(TraceableTensor):
    packed: torch.Tensor  # uint8, two codes a byte along the last dimension
    scale: torch.Tensor  # one a row
    is_padded: bool = False  # an odd row ends in half a byte of padding

    def dense(self):
        codes = torch.stack([self.packed >> 4, self.packed & 15], dim=-1).flatten(-2)
        if self.is_padded:
            codes = codes[..., :-1]
        return (codes.to(self.scale.dtype) - 8) * self.scale


Int4Weight.shard_along(0, {"packed": 0, "scale": 0})


def quantize(weight):
    weight = weight.detach()
    scale = weight.abs().amax(dim=-1, keepdim=True).clamp(min=1e-4) / 7
    codes = ((weight / scale).round() + 8).to(torch.uint8)
    is_padded = weight.shape[-1] % 2 == 1
    codes = nn.functional.pad(codes, (0, int(is_padded)))
    return Int4Weight(codes[..., 0::2] << 4 | codes[..., 1::2], scale, is_padded)


def main():
    layer, x = nn.Linear(64, 32), torch.randn(8, 64)
    exact = layer(x)
    layer.weight = nn.Parameter(quantize(layer.weight), requires_grad=False)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), layer(x))
    print(layer.weight)
    print(f"largest error against float32: {(compiled(x) - exact).abs().max():.3f}")


if __name__ == "__main__":
    main()
