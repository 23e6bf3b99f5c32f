import importlib
import itertools

import pytest
import torch
import torch._inductor.graph
from torch._inductor.utils import run_and_get_code

import dynamo_subclass_fix
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import CAN_PREVENT_FUSION
from dynamo_subclass_fix.patching.seams import Seams
from harness import assert_same

F = pytest.importorskip("bitsandbytes", minversion="0.46").functional
cpu_kernels = importlib.import_module("dynamo_subclass_fix.fixes.bitsandbytes.bitsandbytes_cpu_kernels")
pytestmark = [
    pytest.mark.inductor,
    pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 only"),
]
IS_NEEDED = next(s for s in dynamo_subclass_fix.status() if s.name == "bitsandbytes-cpu-kernels").state != "not needed"
needs_patch = pytest.mark.skipif(not IS_NEEDED, reason="this bitsandbytes has fast kernels of its own")


@pytest.fixture
def loops_on_any_release():
    """Only releases that need no patch have fp4 on CPUs among those that CI installs."""
    seams = Seams()
    if not IS_NEEDED:
        cpu_kernels.install(seams)
        seams.commit()
    yield
    seams.revert()


def quantised(shape=(8, 1024), dtype=torch.float32, quant_type="nf4", **settings):
    try:
        return F.quantize_4bit(torch.randn(shape, dtype=dtype), quant_type=quant_type, **settings)
    except RuntimeError as error:
        pytest.skip(f"this bitsandbytes cannot do it on a CPU: {error}")


def generate(program, *arguments, **settings):
    """The compiled program's result, and whether it still calls one of bitsandbytes' 4-bit kernels."""
    result, (code,) = run_and_get_code(torch.compile(program, fullgraph=True, **settings), *arguments)
    return result, "_4bit.default(" in code[code.index("def call(") :]


@pytest.mark.usefixtures("loops_on_any_release")
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_dequantisation_is_exact(quant_type):
    # From 2048 on, newer releases compile their own kernel with Inductor, which takes long.
    blocksizes = [64, 128, 256, 512, 1024, *([2048, 4096] if IS_NEEDED else [32])]
    weights = [
        quantised(quant_type=quant_type, blocksize=size, compress_statistics=nested)
        for size, nested in itertools.product(blocksizes, [False, True])
    ]

    def program():
        return [F.dequantize_4bit(*weight) for weight in weights]

    results, calls_kernel = generate(program)
    assert not calls_kernel
    torch.testing.assert_close(results, program(), rtol=0, atol=0)


@needs_patch
def test_rounding_to_the_weights_dtype_survives_a_cast_back():
    weights = [quantised(dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]

    def program():
        return [F.dequantize_4bit(*weight).float() for weight in weights]

    results, calls_kernel = generate(program)
    assert calls_kernel != CAN_PREVENT_FUSION
    torch.testing.assert_close(results, program(), rtol=0, atol=0)


@needs_patch
def test_one_token_product_matches_eager():
    cases = [
        (torch.randn(1, 1, 512, dtype=dtype)[..., ::2] / 16, *quantised((5, 256), compress_statistics=nested))
        for dtype, nested in itertools.product([torch.float32, torch.bfloat16], [False, True])
    ]

    def program():
        return [F.gemv_4bit(x, packed, state=state) for x, packed, state in cases]

    results, calls_kernel = generate(program)
    assert not calls_kernel
    assert_same(results, program())


@needs_patch
def test_loops_are_generated_under_dynamic_shapes():
    packed, state = quantised()
    result, calls_kernel = generate(F.dequantize_4bit, packed, state, dynamic=True)
    assert not calls_kernel
    assert torch.equal(result, F.dequantize_4bit(packed, state))


@needs_patch
def test_weight_that_does_not_start_at_a_word_keeps_the_kernel():
    packed, state = quantised()
    shifted = torch.cat([packed[:1], packed])[1:]
    result, calls_kernel = generate(lambda: F.dequantize_4bit(shifted, state))
    assert calls_kernel
    assert torch.equal(result, F.dequantize_4bit(packed, state))


@needs_patch
def test_arguments_that_the_kernel_refuses_still_raise():
    packed, state = quantised()
    state.quant_type = "int4"
    with pytest.raises(RuntimeError, match="quant_type must be nf4"):
        torch.compile(lambda: F.dequantize_4bit(packed, state), fullgraph=True)()
