"""The patches for bitsandbytes."""

import functools

from dynamo_subclass_fix.patching.patch import Audience, LibraryCode, Patch
from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH

_LAYERS, _FUNCTIONAL = "bitsandbytes.nn.modules", "bitsandbytes.functional"
_AUTOGRAD = "bitsandbytes.autograd._functions"
_FORWARD = LibraryCode(_LAYERS, "Linear4bit.forward", "757bc263ad06")
_four_bit_users = functools.partial(Audience, _LAYERS, "Linear4bit")
_RELEASES = {"torch": TRACEABLE_TORCH, "bitsandbytes": ">=0.43,<=0.51.0"}
_patch = functools.partial(Patch, targets=("torch._dynamo", "bitsandbytes"), supported=_RELEASES)
_first_call = functools.partial(_patch, requires=("bitsandbytes-shared-graphs",))
PATCHES = (
    _patch(
        name="bitsandbytes-shared-graphs",
        cures="Blocks that are compiled one by one share their graphs from the first step, with no eager pass.",
        symptom="a block of fresh quantised layers is compiled again",
        relies_on=(_FORWARD, LibraryCode(_LAYERS, "Linear8bitLt.forward", "dccfe8e94a1a")),
        audience=_four_bit_users("a second compilation, and graph breaks under checkpointing"),
    ),
    _first_call(
        name="bitsandbytes-compute-dtype",
        cures="A 4-bit layer chooses its compute dtype before it is traced, so the second step is not compiled again.",
        symptom="Recompiling function ... compute_type_is_set\nMutating a variable ... set_compute_type\n"
        "Attribute 'compute_... on an outer-scope object",
        relies_on=(_FORWARD, LibraryCode(_LAYERS, "Linear4bit.set_compute_type", "db3e6d50ef91")),
        audience=_four_bit_users("a second compilation, and graph breaks under checkpointing"),
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1184",
    ),
    _first_call(
        name="bitsandbytes-bias-cast",
        cures="A 4-bit layer whose bias has another dtype than its input is traced.",
        symptom="Could not set tensor of type c10::BFloat16\n"
        "Failed to mutate tensor data attribute to different dtype\n"
        "`data` of a plain tensor is given another shape or dtype",
        relies_on=(_FORWARD,),
        audience=_four_bit_users("a graph break or an error where a bias has another dtype than the input"),
        upstream="https://github.com/pytorch/pytorch/issues/152162",
    ),
    _first_call(
        name="bitsandbytes-cpu-repacking",
        cures="A 4-bit layer that repacks its weight at its first evaluation on a CPU is compiled once.",
        symptom="Recompiling function ... ['weight']' size mismatch\nA must be a vector with leading dimensions of 1\n"
        "`bitsandbytes::gemv_4bit` would be given only the values of a Params4bit\n"
        "Unsupported ... _convert_weight_packed_for_cpu",
        needed={"bitsandbytes": ">=0.49"},
        relies_on=(
            _FORWARD,
            LibraryCode(_FUNCTIONAL, "_convert_weight_packed_for_cpu", "8729ec36e655"),
            LibraryCode(_FUNCTIONAL, "gemv_4bit", "3292b0a7de54"),
        ),
        audience=_four_bit_users("graph breaks when evaluating on a CPU with AVX512-BF16"),
    ),
    _patch(
        name="bitsandbytes-sharded-weights",
        cures="A 4-bit layer is traced under FSDP, which gathers its weight into a plain tensor.",
        symptom="a graph break where a 4-bit layer restores its weight",
        relies_on=(_FORWARD, LibraryCode(_LAYERS, "fix_4bit_weight_quant_state_from_module", "0d9f4da20d11")),
        audience=_four_bit_users("a graph break in each 4-bit layer under FSDP"),
        requires=("subclass-tracing",),
    ),
    _patch(
        name="bitsandbytes-state-attributes",
        cures="A 4-bit layer that asks its `QuantState` for an optional attribute is traced.",
        symptom="Unsupported: hasattr with custom __getattr__",
        needed={"torch": "==2.4.*", "bitsandbytes": ">=0.50"},
        relies_on=(LibraryCode(_FUNCTIONAL, "QuantState.__getattr__", "cc18cd7f180d"),),
        audience=_four_bit_users("a graph break in each 4-bit layer"),
    ),
    _patch(
        name="bitsandbytes-weight-marks",
        cures="Adapters can be merged into, and accelerate can move, quantised weights that have been compiled.",
        symptom="__new__() got an unexpected keyword argument '_dynamo_static_input_type'",
        needed={"bitsandbytes": "<0.50"},
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1900",
    ),
    _patch(
        name="bitsandbytes-backward-memory",
        cures="Compiled training keeps no dequantised 4-bit weight for the backward pass.",
        symptom="a compiled step needs more memory than an eager one, as it keeps the dequantised weights",
        needed={"bitsandbytes": "<0.50"},
    ),
    _patch(
        name="bitsandbytes-cpu-kernels",
        cures="On x86 CPUs under Inductor, a 4-bit weight is multiplied by a few tokens without being dequantised.",
        symptom="compiled code dequantises a whole weight for one token",
        targets=("torch._inductor.graph", "bitsandbytes"),
        needed={"bitsandbytes": ">=0.46"},
        relies_on=(LibraryCode("bitsandbytes.backends.default.ops", "_gemm_4bit_default_impl", "20224fa9b34b"),),
        audience=_four_bit_users("slower tokens on a CPU"),
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1789",
    ),
    _patch(
        name="bitsandbytes-legacy-kernels",
        cures="The 4-bit and blockwise kernels that bitsandbytes calls through ctypes stay in the graph.",
        symptom="unsupported builtin None._SimpleCData.__new__\nct.c_void_p(A...data_ptr())",
        supported={"torch": TRACEABLE_TORCH, "bitsandbytes": ">=0.43"},
        needed={"bitsandbytes": "<0.46"},
        upstream="https://github.com/pytorch/pytorch/issues/128095",
    ),
    _first_call(
        name="bitsandbytes-int8",
        cures="A frozen `Linear8bitLt`, outliers included, is one operator in a graph that is compiled once.",
        symptom="dynamic shape operator: bitsandbytes.int8_vectorwise_quant\n"
        "Dynamic shape operator ... bitsandbytes.int8_vectorwise_quant\nan int8 layer is compiled again\n"
        "`data` of a Int8Params is assigned, and the backward pass needs that tensor\n"
        "Expected a proper Tensor but got None ... MatMul8bitFp",
        needed={"bitsandbytes": ">=0.45"},
        relies_on=(
            LibraryCode(_LAYERS, "Linear8bitLt.forward", "dccfe8e94a1a"),
            LibraryCode(_LAYERS, "Linear8bitLt.init_8bit_state", "2afe9bc31d08"),
            LibraryCode(_AUTOGRAD, "matmul", "b61211c5bf4e"),
            LibraryCode(_AUTOGRAD, "MatMul8bitLt.backward", "149d411b609b"),
        ),
        audience=Audience(_LAYERS, "Linear8bitLt", "graph breaks or errors in each int8 layer"),
    ),
)
