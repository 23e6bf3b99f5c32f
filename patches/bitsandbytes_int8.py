"""An int8 layer has shapes that depend on its input's outliers, and its first call changes what its graph guards."""

import bitsandbytes as bnb
import torch
import torch._dynamo.testing

import dynamo_subclass_fix  # noqa: F401


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = bnb.nn.Linear8bitLt(16, 16, has_fp16_weights=False, threshold=2.0).to(device)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: layer(x), backend=counter, fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 16, device=device, requires_grad=True)
        torch.testing.assert_close(compiled(x), layer(x))
    assert counter.frame_count == 1, "an int8 layer is compiled again"


if __name__ == "__main__":
    main()
