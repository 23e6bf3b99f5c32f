"""Have Inductor call our own loops for bitsandbytes' 4-bit operators on a CPU.

The library dequantises the whole weight to multiply it by one token, and before 0.49 does so with a chain of eager
operators. Graphs keep its operators until Inductor lowers them, so other backends, other devices and any arguments not
checked for here use its kernels.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import bitsandbytes
import torch
from torch import Tensor
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule, Node

import dynamo_subclass_fix
from dynamo_subclass_fix.fixes.bitsandbytes import cpu_operators
from dynamo_subclass_fix.fixes.bitsandbytes.old_releases import CPU_TAKES_ANY_WEIGHT, HAS_NATIVE_DEQUANTISATION
from dynamo_subclass_fix.patching.seams import Seams

aten = torch.ops.aten
_BLOCKSIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_NESTED = ("absmax_8bit", "absmax_code", "absmax_offset")
#: An operator of ours and its arguments.
Replacement = tuple[Any, tuple[object, ...]]


def install(seams: Seams) -> None:
    seams.require(torch.ops.bitsandbytes, "dequantize_4bit")

    def lower(original: Callable[..., None], lowering: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> None:
        # A program that is compiled ahead of time must run without Python.
        stands_alone = kwargs.get("aot_mode") or kwargs.get("cpp_wrapper")
        has_loops = sys.platform != "win32" and torch.backends.cpu.get_cpu_capability() in cpu_operators.LANES
        if has_loops and not stands_alone and _replace_operators(gm):
            seams.count_use()
        original(lowering, gm, *args, **kwargs)

    seams.wrap(GraphLowering, "__init__", lower, expects=("self", "gm"))
    seams.wrap(FxGraphHashDetails, "__init__", _extend_cache_key, expects=("self", "gm"))


def _extend_cache_key(original: Callable[..., None], details: Any, graph: Any, *args: object, **kwargs: object) -> None:
    """Which operators are replaced depends on the installed bitsandbytes. Other graphs keep their keys."""
    original(details, graph, *args, **kwargs)
    parts = [] if graph is None else [part for part in graph.modules() if isinstance(part, GraphModule)]
    if any("torch.ops.bitsandbytes." in part.code for part in parts):
        versions = dynamo_subclass_fix.__version__, bitsandbytes.__version__
        details.bitsandbytes_cpu_kernels = *versions, torch.backends.cpu.get_cpu_capability()


def _replace_operators(module: GraphModule) -> bool:
    """Products come first, as they may leave a dequantisation unused."""
    graph, is_changed = module.graph, False
    for find in (_product, _dequantisation):
        for node in list(graph.nodes):
            if replacement := find(node):
                unused, is_changed = node.all_input_nodes, True
                node.target, node.args, node.kwargs = *replacement, {}
                for stale in ("eager_input_vals", "arg_kwarg_vals"):
                    node.meta.pop(stale, None)
                _erase(unused)
    if is_changed:
        module.recompile()
    return is_changed


def _erase(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if not node.users and (node.target is aten.permute.default or _name_of(node) == "dequantize_4bit"):
            earlier = node.all_input_nodes
            node.graph.erase_node(node)
            _erase(earlier)


def _name_of(node: Node) -> str | None:
    return node.target._opname if getattr(node.target, "namespace", None) == "bitsandbytes" else None  # type: ignore[union-attr]


def _arguments(node: Any) -> dict[str, Any]:
    return {**{each.name: value for each, value in zip(node.target._schema.arguments, node.args)}, **node.kwargs}


def _dequantisation(node: Node) -> Replacement | None:
    if HAS_NATIVE_DEQUANTISATION or _name_of(node) != "dequantize_4bit" or node.target._schema.is_mutable:  # type: ignore[union-attr]
        return None
    packed, scales, blocksize, kind, shape, dtype = given = tuple(_arguments(node).values())
    return (cpu_operators.dequantise, given) if _fits(packed, shape, scales, blocksize, kind, dtype) else None


def _product(node: Any) -> Replacement | None:
    if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
        given = _with_dequantised(node.args[-2], node.args[-1], node.args[0] if len(node.args) == 3 else None)
    elif _name_of(node) in ("gemm_4bit", "gemv_4bit") and not node.target._schema.is_mutable:
        given = _arguments(node)
    else:
        return None
    if given is None or not _are_few_rows(x := given["A"].meta["val"], given["shapeB"]):
        return None
    bias, nested = given.get("bias"), [given[name] for name in _NESTED if given.get(name) is not None]
    if bias is not None and (list(bias.meta["val"].shape), bias.meta["val"].dtype) != (given["shapeB"][:1], x.dtype):
        return None
    weight = given["B"], given["shapeB"], given["absmax"], given["blocksize"], given.get("quant_type", "nf4")
    code = given.get("code") if CPU_TAKES_ANY_WEIGHT else None
    if not _fits(*weight, x.dtype, nested) or (code is not None and not _fits(*weight[:-1], "fp4", x.dtype)):
        return None
    return cpu_operators.multiply, (given["A"], *weight, bias, nested, code)


def _with_dequantised(x: Node, weight: Any, bias: Node | None) -> dict[str, Any] | None:
    """The arguments of `gemm_4bit` for `x @ weight`, if that weight is the transpose of one that is dequantised."""
    is_transposed = False
    while weight.target is aten.permute.default:
        weight, is_transposed = weight.args[0], is_transposed != (list(weight.args[1]) == [1, 0])
    if not is_transposed or _name_of(weight) != "dequantize_4bit":
        return None
    stored = _arguments(weight)
    return {**stored, "A": x, "B": stored["A"], "shapeB": stored["shape"], "bias": bias}


def _are_few_rows(x: Tensor, shape: Sequence[int]) -> bool:
    """For dynamic sizes the example decides, with no guard, since the operator takes any number."""
    rows = math.prod(size if isinstance(size, int) else size.node.hint or math.inf for size in x.shape[:-1])
    return len(shape) == 2 and rows <= cpu_operators.MOST_ROWS and x.shape[-1] == shape[1] and shape[1] % 32 == 0


def _fits(
    packed: Node,
    shape: Sequence[int],
    scales: Node,
    blocksize: int,
    kind: str,
    dtype: torch.dtype,
    nested: Sequence[Node] = (),
) -> bool:
    """The loops check nothing, so every length and dtype is checked here."""
    if not all(isinstance(size, int) for size in (blocksize, *shape)) or blocksize not in _BLOCKSIZES:
        return False
    weight, *others = (node.meta["val"] for node in (packed, scales, *nested))
    count = math.prod(shape)
    blocks, is_flat = count // blocksize, weight.dim() < 2 or 1 in weight.shape  # A repacked weight is a matrix.
    wanted = [(torch.float32, -(-blocks // 256)), (torch.uint8, blocks), (torch.float32, 256), (torch.float32, 1)]
    return (
        all(each.device.type == "cpu" for each in (weight, *others))
        and (weight.dtype == torch.uint8 or CPU_TAKES_ANY_WEIGHT)
        and is_flat
        and dtype in cpu_operators.PRECISIONS
        and bool(weight.numel() * weight.element_size() * 2 == blocks * blocksize == count > 0)
        and [(each.dtype, each.numel()) for each in others] == (wanted if nested else [(torch.float32, blocks)])
        and cpu_operators.exact_code(kind, blocksize, dtype) is not None
        and (shape[-1] % blocksize == 0 or cpu_operators.lets_blocks_span_rows(kind, blocksize, dtype))
    )
