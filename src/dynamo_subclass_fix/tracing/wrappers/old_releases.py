"""How each release treats wrapper subclasses."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.guards import add_check, guarded_value
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.tracing.classes import is_users_wrapper

Check = Callable[[Any], bool]


def guard_metadata(seams: Seams, own_check: Callable[[Any, Any], Check | None]) -> None:
    """Guard a wrapper's metadata with `own_check(output_graph, wrapper)`, or else as torch does from 2.5."""

    def metadata_match(stock: Callable[..., None], builder: Any, guard: Any) -> None:
        check = own_check(builder.check_fn_manager.output_graph, guarded_value(builder, guard))
        if check is None:
            stock(builder, guard)
        else:
            _add(builder, guard, check)

    def METADATA_MATCH(builder: Any, guard: Any) -> None:
        metadata_match(_compare_with_copy, builder, guard)

    def wrap_tensor(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if is_users_wrapper(type(value)):
            install_guard(builder.source.make_guard(METADATA_MATCH))
        return original(builder, value)

    if RELEASE < (2, 5):
        seams.wrap(VariableBuilder, "wrap_tensor", wrap_tensor, ("self", "value"))
    else:
        seams.wrap(GuardBuilder, "TENSOR_SUBCLASS_METADATA_MATCH", metadata_match, ("self", "guard"))


def _compare_with_copy(builder: Any, guard: Any) -> None:
    wrapper = guarded_value(builder, guard)
    traced = copy.deepcopy(wrapper.__tensor_flatten__()[1])
    same = getattr(type(wrapper), "__metadata_guard__", lambda a, b: a == b)
    _add(builder, guard, lambda candidate: same(traced, candidate.__tensor_flatten__()[1]))


def _add(builder: Any, guard: Any, check: Check) -> None:
    kind = type(guarded_value(builder, guard))
    add_check(builder, guard, lambda value: type(value) is kind and check(value), f"{guard.name} has the same metadata")


def mend_dynamic_strides(seams: Seams) -> None:
    """A graph returns a wrapper's symbolic sizes and then its strides. 2.6 to 2.11 read both from the sizes."""

    def compute(original: Callable[..., Any], meta: Any, all_args: Any, *, curr_start_idx: int) -> Any:
        geometry = size, _ = original(meta, all_args, curr_start_idx=curr_start_idx)
        symbols = sum(length is None for length in meta.outer_size)
        if not (symbols and is_users_wrapper(meta.original_subclass_type)):
            return geometry
        # The sizes are read again, and there may be fewer strides than sizes.
        return size, original(meta, [*all_args[curr_start_idx + symbols :], *size], curr_start_idx=0)[1]

    if (2, 6) <= RELEASE < (2, 12):
        seams.wrap(SubclassCreationMeta, "compute_outer_size_and_stride", compute, ("self", "all_args"))


def skip_frames_within_dispatch(seams: Seams) -> None:
    """2.4 compiles the code of a `__torch_dispatch__` that runs eagerly, where AOTAutograd cannot work."""

    def has_tensor_in_frame(original: Callable[[Any], bool], frame: Any) -> bool:
        return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot) and original(
            frame
        )

    if RELEASE < (2, 5):
        seams.wrap(convert_frame, "has_tensor_in_frame", has_tensor_in_frame, ("frame",))


def keep_nested_wrappers_from_kernels(seams: Seams) -> None:
    """2.4 unwraps one level only, and a generated kernel that is handed the inner wrapper kills the process."""

    def is_nested(value: Any) -> bool:
        names = value.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(value) else ()
        return any(is_traceable_wrapper_subclass(getattr(value, name)) for name in names)

    def run_as_it_is(graph: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        return make_boxed_func(graph.forward)

    def compile_module(original: Callable[..., Any], module: torch.nn.Module, inputs: Any, **options: Any) -> Any:
        if any(map(is_nested, (*inputs, *module.parameters(), *module.buffers()))):
            return original(module, inputs, fw_compiler=run_as_it_is)
        return original(module, inputs, **options)

    if RELEASE < (2, 5):
        common = importlib.import_module("torch._dynamo.backends.common")
        seams.wrap(common, "aot_module_simplified", compile_module, ("mod", "args"))
