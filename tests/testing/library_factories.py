"""Factories for other libraries' tensors: `python -m dynamo_subclass_fix check library_factories.py:NAME`."""

import torch

from dynamo_subclass_fix.testing import limits

weights = limits(
    shapes=[(rows, columns) for rows in (16, 32, 64, 96, 160) for columns in (128, 256)],
    dtypes=[torch.float32, torch.bfloat16],
)


def _quantized_by_torchao(tensor, config):
    from torchao.quantization import quantize_

    layer = torch.nn.Linear(tensor.shape[1], tensor.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(tensor.contiguous(), requires_grad=False)
    quantize_(layer, config)
    return layer.weight


@weights
def torchao_int8(tensor):
    from torchao.quantization import Int8WeightOnlyConfig

    return _quantized_by_torchao(tensor, Int8WeightOnlyConfig())


@weights
def torchao_int8_dynamic(tensor):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    return _quantized_by_torchao(tensor, Int8DynamicActivationInt8WeightConfig())


@weights
def torchao_nf4(tensor):
    from torchao import dtypes, quantization

    to_nf4 = getattr(quantization, "to_nf4", None) or dtypes.to_nf4
    return to_nf4(tensor.contiguous(), 64, 2)


@weights
def quanto_int8(tensor):
    from optimum.quanto import AbsmaxOptimizer, qint8, quantize_weight

    return quantize_weight(tensor, qint8, 0, AbsmaxOptimizer()(tensor, qint8, 0))


@weights
def quanto_int4(tensor):
    from optimum.quanto import MaxOptimizer, qint4, quantize_weight

    tensor = tensor.contiguous()
    scale, shift = MaxOptimizer()(tensor, qint4, 0, 32)
    return quantize_weight(tensor, qint4, 0, scale, shift, 32, optimized=False)
