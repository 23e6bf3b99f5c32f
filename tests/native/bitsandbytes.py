"""Runs the real Python code of bitsandbytes 0.43 to 0.45 without a GPU, with bitsandbytes.c for its CUDA library."""

import ctypes
import importlib.util
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo

import native


def import_with_stand_in():
    # Before 0.45, its Triton kernels ask for a GPU as they are imported.
    find_spec = importlib.util.find_spec
    with mock.patch(
        "importlib.util.find_spec", lambda name, *rest: None if name == "triton" else find_spec(name, *rest)
    ):
        import bitsandbytes

    functional, library = bitsandbytes.functional, native.load("bitsandbytes")
    for name in ("nf4", "fp4"):
        (ctypes.c_float * 16).in_dll(library, name)[:] = functional.get_4bit_type(name, device="cpu").tolist()
    for name in ("cquantize_blockwise_cpu_fp32", "cdequantize_blockwise_cpu_fp32"):  # These it has for CPUs.
        setattr(library, name, getattr(functional.lib, name))
    functional.lib = library
    for name in ("is_on_gpu", "pre_call", "post_call", "get_tensor_stream", "_get_tensor_stream"):
        setattr(functional, name, lambda *args: None)
    functional.CUBLAS_Context.get_instance = lambda: SimpleNamespace(get_context=lambda device: None)
    return bitsandbytes


def four_bit(linear, quant_type="nf4", double_quant=False, compute_dtype=None):
    """A `Linear4bit` with the weights of `linear`. The package itself quantises on GPUs only."""
    import bitsandbytes as bnb

    weight, code = linear.weight.detach(), bnb.functional.get_4bit_type(quant_type, device="cpu")
    blocks = weight.float().view(-1, 64)
    absmax = blocks.abs().amax(1)
    nibbles = ((blocks / absmax[:, None]).view(-1, 1) - code).abs().argmin(1).to(torch.uint8)
    offset = nested = None
    if double_quant:
        offset = absmax.mean()
        absmax, nested = bnb.functional.quantize_blockwise(absmax - offset, blocksize=256)
    state = bnb.functional.QuantState(absmax, weight.shape, code, 64, quant_type, weight.dtype, offset, nested)

    layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, compute_dtype, double_quant, quant_type)
    packed = (nibbles[::2] << 4 | nibbles[1::2]).view(-1, 1)
    layer.weight = bnb.nn.Params4bit(packed, False, state, quant_type=quant_type, module=layer, bnb_quantized=True)
    layer.quant_state, layer.bias = state, linear.bias
    return layer


def eight_bit(linear, threshold=6.0):
    """A frozen `Linear8bitLt` with the weights of `linear`, on 0.45 or any later release."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(linear.in_features, linear.out_features, False, False, threshold)
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(linear.weight.detach().half())
    layer.weight = bnb.nn.Int8Params(codes, False, False, codes, scales)
    layer.bias = linear.bias
    # peft moves each layer to its own device, at which 0.46 quantises the codes again on a CPU.
    layer._apply = lambda *args, **kwargs: layer
    return layer
