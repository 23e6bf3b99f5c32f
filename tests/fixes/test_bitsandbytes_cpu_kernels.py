import itertools
import math

import pytest
import torch
import torch._inductor.graph
from torch._inductor.utils import run_and_get_code

from harness import assert_same, run_python

bnb = pytest.importorskip("bitsandbytes", minversion="0.46")
F = bnb.functional

from dynamo_subclass_fix.fixes.bitsandbytes import cpu_operators  # noqa: E402
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import CPU_TAKES_ANY_WEIGHT, HAS_NATIVE_DEQUANTISATION  # noqa: E402

pytestmark = [
    pytest.mark.inductor,
    pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 only"),
]
KINDS = ["nf4", "fp4"] if CPU_TAKES_ANY_WEIGHT else ["nf4"]
STORAGES = [torch.uint8, torch.bfloat16] if CPU_TAKES_ANY_WEIGHT else [torch.uint8]


def quantised(shape=(8, 1024), dtype=torch.float32, quant_type="nf4", **settings):
    return F.quantize_4bit(torch.randn(shape, dtype=dtype) / 16, quant_type=quant_type, **settings)


def generate(program, *arguments, **settings):
    """The compiled program's result, and whether it still calls one of bitsandbytes' 4-bit kernels."""
    result, (code,) = run_and_get_code(torch.compile(program, fullgraph=True, **settings), *arguments)
    lines = [line for line in code[code.index("def call(") :].splitlines() if not line.strip().startswith("#")]
    return result, any("bitsandbytes." in line and "_4bit.default(" in line for line in lines)


@pytest.mark.parametrize("dtype", cpu_operators.PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_loops_dequantise_exactly_and_multiply_any_number_of_rows(kind, dtype):
    for blocksize, shape in ((64, (6, 96)), (128, (520, 256)), (1024, (4, 1024))):
        packed, state = quantised(shape, dtype, kind, blocksize=blocksize)
        state.shape = torch.Size((math.prod(shape) // blocksize, blocksize))  # Every release is right for whole rows.
        weight, bias = F.dequantize_4bit(packed, state).view(shape), torch.randn(shape[0], dtype=dtype)
        assert torch.equal(cpu_operators.dequantise(packed, state.absmax, blocksize, kind, shape, dtype), weight)
        for rows in range(10):
            x = torch.randn(rows, 1, 2 * shape[1], dtype=dtype)[..., ::2]
            got = cpu_operators.multiply(x, packed, shape, state.absmax, blocksize, kind, bias, [], None)
            assert_same(got, torch.nn.functional.linear(x, weight, bias))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests run on AVX2")
def test_loops_are_right_on_avx2_and_two_threads():
    test = f"{__file__}::{test_loops_dequantise_exactly_and_multiply_any_number_of_rows.__name__}"
    done = run_python("-m", "pytest", "-q", test, ATEN_CPU_CAPABILITY="avx2", OMP_NUM_THREADS="2")
    assert done.returncode == 0, done.stdout


def test_blocks_that_span_rows_give_the_installed_kernels_product():
    (packed, state), x = quantised((6, 96), blocksize=64), torch.randn(2, 96)

    def program(x):
        return x @ F.dequantize_4bit(packed, state).t()

    assert_same(generate(program, x)[0], program(x))


def test_few_tokens_are_multiplied_without_dequantising():
    cases = []
    for rows, dtype, kind, storage, nested in itertools.product(
        [1, 8], [torch.float32, torch.bfloat16], KINDS, STORAGES, [False, True]
    ):
        weight = quantised((72, 256), dtype, kind, compress_statistics=nested, quant_storage=storage)
        cases.append(
            (torch.randn(rows, 1, 256, dtype=dtype), *weight, torch.randn(72, dtype=dtype) if nested else None)
        )

    def program():
        return [bnb.matmul_4bit(x, packed.t(), state, bias=bias) for x, packed, state, bias in cases]

    results, calls_kernel = generate(program)
    assert not calls_kernel
    assert_same(results, program())


def test_graph_for_dynamic_sizes_takes_many_rows_too():
    packed, state = quantised(compress_statistics=True)

    def program(x):
        return bnb.matmul_4bit(x, packed.t(), state)

    few, many, compiled = torch.randn(3, 1024), torch.randn(40, 1024), torch.compile(program, fullgraph=True)
    torch._dynamo.mark_dynamic(few, 0)
    assert_same(compiled(few), program(few))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(compiled(many), program(many))


def test_dequantisation_is_ours_unless_the_librarys_is_native():
    packed, state = quantised(dtype=torch.bfloat16)
    result, calls_kernel = generate(lambda: F.dequantize_4bit(packed, state).float(), dynamic=True)
    assert calls_kernel == HAS_NATIVE_DEQUANTISATION
    assert torch.equal(result, F.dequantize_4bit(packed, state).float())


@pytest.mark.skipif(not CPU_TAKES_ANY_WEIGHT, reason="0.46 cannot quantise it")
def test_last_block_that_is_not_full_keeps_the_kernel():
    (packed, state), x = quantised((3, 32)), torch.randn(2, 32)
    result, calls_kernel = generate(lambda: bnb.matmul_4bit(x, packed.t(), state))
    assert calls_kernel
    assert_same(result, bnb.matmul_4bit(x, packed.t(), state))


@pytest.mark.skipif(CPU_TAKES_ANY_WEIGHT, reason="the message is that of 0.46")
def test_arguments_that_the_kernel_refuses_still_raise():
    packed, state = quantised()
    state.quant_type = "int4"
    with pytest.raises(RuntimeError, match="quant_type must be nf4"):
        torch.compile(lambda: F.dequantize_4bit(packed, state), fullgraph=True)()
