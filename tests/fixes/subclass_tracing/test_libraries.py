"""The subclasses of real libraries, which the tracer knows nothing of."""

import pytest
import torch
from torch import nn


def test_torchvision_images_and_masks(same_as_eager):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def case(compile):
        model = nn.Conv2d(3, 2, 1)
        run = compile(lambda image, mask: (model(image), mask.clone(), mask.to(torch.float64), mask + mask.shape[0]))
        return run(tv_tensors.Image(torch.rand(3, 4, 4)), tv_tensors.Mask(torch.rand(4, 4)))

    same_as_eager(case)


def test_monai_results_carry_their_own_metadata(same_as_eager, monkeypatch):
    # MONAI uses this on import, and the newest torch no longer has it.
    monkeypatch.setattr(torch.jit, "interface", getattr(torch.jit, "interface", lambda cls: cls), raising=False)
    data = pytest.importorskip("monai.data")

    def case(compile):
        run = compile(lambda x: torch.sigmoid(x * 2))
        results = [run(data.MetaTensor(torch.randn(1, 2, 2), meta={"patient": name})) for name in ("a", "b")]
        return [(type(y), y.as_tensor(), y.affine, y.meta["patient"]) for y in results]

    same_as_eager(case)


def test_torchao_int8_weights(same_as_eager):
    quantization = pytest.importorskip("torchao.quantization")

    def case(compile):
        model = nn.Sequential(nn.Linear(32, 8))
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        with torch.no_grad():
            return compile(lambda x: (model(x), model[0].weight.dequantize()))(torch.randn(2, 32))

    same_as_eager(case)


def test_diffusers_gguf_weights(same_as_eager):
    gguf = pytest.importorskip("gguf")
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")

    def case(compile):
        kind = gguf.GGMLQuantizationType.Q4_0
        layer = utils.GGUFLinear(32, 8, compute_dtype=torch.float32)
        codes = torch.from_numpy(gguf.quants.quantize(torch.randn(8, 32).numpy(), kind))
        layer.weight = utils.GGUFParameter(codes, quant_type=kind)
        x = torch.randn(2, 32, requires_grad=True)
        y = compile(layer)(x)
        y.sum().backward()
        return y, x.grad

    same_as_eager(case)
