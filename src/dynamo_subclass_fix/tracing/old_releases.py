"""Faults of some releases that only get in the way once subclasses are traced."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch._dynamo import guards, symbolic_convert, trace_rules
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, GradSource, LocalSource, Source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstDictVariable,
    DeletedVariable,
    LazyVariableTracker,
    NNModuleVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UnspecializedNNModuleVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import runtime_wrappers
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.autograd import has_saved_tensor_hooks, pop_hooks, push_hooks
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.guards import distinct_tensors, guard_instance_entry, guard_type
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Original,
    Translator,
    const,
    is_a,
    is_unrealised,
    modules_that_run_fakes,
    pending_writes,
    unbroken,
)
from dynamo_subclass_fix.tracing.backward.overrides import current_backward
from dynamo_subclass_fix.tracing.backward.saved import PACKED
from dynamo_subclass_fix.tracing.classes import holds_subclass, is_traced_class, is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch.identity import note_attribute
from dynamo_subclass_fix.tracing.state import existing_state, has_met_a_subclass, is_ours, is_under_an_instance
from dynamo_subclass_fix.tracing.trackers import Class, fake_of, is_class, works_on_an_instance


def _check_rules(original: Callable[..., bool], obj: object, is_inlined_call: bool = False) -> bool:
    """`torch.compile(F.relu)` trips an assertion where it should give the function a frame to trace."""
    is_function = isinstance(obj, types.FunctionType) and not is_inlined_call
    if is_function and trace_rules.lookup(obj) is TorchInGraphFunctionVariable:
        return True
    return original(obj, is_inlined_call)


def _add_shape_guard(original: Callable[..., None], builder: Any, parts: list[str], *args: Any, **kwargs: Any) -> None:
    """Shape guards call `x.size()` in Python. Later releases turn `__torch_function__` off around every guard."""
    if not parts or not has_met_a_subclass(builder.check_fn_manager.output_graph):
        return original(builder, parts, *args, **kwargs)
    names = kwargs.pop("closure_vars", None) or (args[1] if len(args) > 1 else vars(guards)["CLOSURE_VARS"])
    check = eval(f"lambda L: ({') and ('.join(parts)})", {**names, "G": builder.scope["G"]})

    def quiet_check(frame_locals: object) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return check(frame_locals)

    return original(builder, ["___check(L)"], args[0], {"___check": quiet_check}, *args[2:], **kwargs)


def _compile_checks(original: Callable[..., object], manager: Any, builder: Any, *args: Any, **kwargs: Any) -> object:
    """Torch's guard that inputs are distinct keeps for ever a tensor that it meets twice, so ours fails first.

    An override's frame serves `x * x` and `x * y` in turn, and would lose an activation at each step.
    """
    if has_met_a_subclass(manager.output_graph):
        scope = manager.output_graph.local_scope  # A module's tensors are many, and live on anyway.
        roots = tuple(f"L[{name!r}]" for name, value in scope.items() if not issubclass(type(value), torch.nn.Module))
        arguments, seen = [each for name, each in distinct_tensors(builder) if name.startswith(roots)], set[int]()

        def start(_: object) -> bool:
            seen.clear()
            return True

        def is_new(tensor: object) -> bool:
            count = len(seen)
            seen.add(id(tensor))
            return len(seen) > count

        if len(arguments) > 1:
            builder.guard_manager.root.add_lambda_guard(start, ["True"])
            for each in arguments:
                each.add_lambda_guard(is_new, ["the arguments are distinct tensors"])
    return original(manager, builder, *args, **kwargs)


def _forget_path_for_floats(original: Callable[..., object], output: OutputGraph, *args: Any, **kwargs: Any) -> object:
    """Torch 2.6 traces again once a changing float must be a constant, and then expects the path that it had logged."""
    try:
        return original(output, *args, **kwargs)
    except RestartAnalysis as restart:
        if type(restart).__name__ == "TensorifyScalarRestartAnalysis" and has_met_a_subclass(output):
            output.root_tx.speculation_log.clear()
        raise


def _make_guard_builder(original: Callable[..., None], builder: Any, *args: object, **kwargs: object) -> None:
    """Building a guard on `weight.grad` would fire `__torch_function__`. Other graphs do not pay for the cure."""
    original(builder, *args, **kwargs)
    if existing_state(builder.check_fn_manager.output_graph) is not None:
        method = weakref.WeakMethod(builder.get)  # A cycle would keep the frame's variables alive.

        def look_up(*args: object, **kwargs: object) -> object:
            with torch._C.DisableTorchFunctionSubclass():
                return cast(Callable[..., object], method())(*args, **kwargs)

        builder.get = look_up


def _find_manager(original: Callable[..., object], builder: Any, source: Source) -> object:
    """Checking a guard on `weight.grad` would fire `__torch_function__`, unless it is read in C++."""
    is_gradient = type(source) is AttrSource and source.member == "grad"
    if is_gradient and is_traced_class(type(builder.get(source.base.name()))):  # type: ignore[attr-defined]
        source = GradSource(source.base, "grad")  # type: ignore[attr-defined]
    return original(builder, source)


def _break_at_store(original: Callable[..., None], tx: Translator, instruction: object) -> None:
    """Unlike at other breaks, Dynamo would resume inside a loop, and then read past the end of the loop's iterator."""
    if is_ours(tx.output) and tx.maybe_has_backedge():
        raise SkipFrame("the graph breaks at an assignment within a loop")
    original(tx, instruction)


def _call_hasattr(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    """The graph breaks at `hasattr(tensor, name)`, with which overrides tell their own arguments from others."""
    note_attribute(tx, tensor, name)
    if not has_met_a_subclass(tx.output) or not (
        is_users_wrapper(tensor.python_type()) or works_on_an_instance(tx) or current_backward(tx.output)
    ):
        return original(tensor, tx, name)
    if hasattr(tensor.python_type(), name):
        return const(True)
    if name in (writes := pending_writes(tx, tensor)):
        return const(not is_a(writes[name], DeletedVariable))
    if tensor.source is None:
        return const(hasattr(fake_of(tensor), "__tensor_flatten__") and name in vars(fake_of(tensor)))
    is_present = name in vars(value_in(tx, tensor.source))
    guard_instance_entry(tensor.source, name, is_present)
    return const(is_present)


def _set_name_hint(original: Callable[..., None], tracker: VariableTracker, name: str) -> None:
    """Storing a value in a local variable would realise it, and so guard on it."""
    if not (is_unrealised(tracker) and is_under_an_instance(Translator.current_tx().output, tracker.source)):
        original(tracker, name)


_INSTRUCTIONS: Note[dict[types.CodeType, object]] = Note("instructions", dict, Lifetime.FRAME)


def _disassemble_once(original: Callable[..., object], code: types.CodeType) -> object:
    """An override is inlined at each use of an instance, and Dynamo would disassemble it each time."""
    output = Translator.current_tx().output
    if not has_met_a_subclass(output):
        return original(code)
    known = _INSTRUCTIONS.of(output)
    return known.get(code) or known.setdefault(code, original(code))


def _name_node(original: Callable[..., None], tracker: VariableTracker, name: str) -> None:
    """Constructors call their new instance `self`. A node of that name would hide the graph's own module."""
    if name != "self" or not has_met_a_subclass(Translator.current_tx().output):
        original(tracker, name)


_HAS_MODULE_ARGUMENT = Note("has an argument that holds a subclass", bool)


def _wrap_module(original: Original, builder: VariableBuilder, module: torch.nn.Module) -> VariableTracker:
    """Dynamo compiles anew for each module that is passed to a function, where later releases share the graph."""
    code, source = builder.tx.output.root_tx.f_code, builder.source
    is_argument = isinstance(source, LocalSource) and source.local_name in set(code.co_varnames[: code.co_argcount]) - {
        "self"
    }
    if not is_argument or builder.tx.output.export or not holds_subclass(module):
        return original(builder, module)
    guard_type(source)
    _HAS_MODULE_ARGUMENT.set(builder.tx.output, True)
    return builder.tx.output.side_effects.track_object_existing(
        module, UnspecializedNNModuleVariable(module, source=source)
    )


def _list_modules(
    original: Original,
    tracker: NNModuleVariable,
    tx: Translator,
    name: str,
    args: Arguments,
    *rest: Any,
    **options: Any,
) -> VariableTracker:
    """The `parameters()` of such an argument pass a set on to its children, which Dynamo's model of them refuses."""
    if name != "named_modules" or not args or not _HAS_MODULE_ARGUMENT.peek(tx.output):
        return original(tracker, tx, name, args, *rest, **options)
    method = type(tx.output.get_submodule(tracker.module_key)).named_modules
    return tx.inline_user_function_return(UserFunctionVariable(method), [tracker, *args], rest[0])


def _clone_dict(
    original: Callable[..., VariableTracker], tracker: VariableTracker, **changes: object
) -> VariableTracker:
    """A copy would keep the source, and so come out of the graph as the dictionary that it was copied from."""
    if "mutable_local" in changes and is_under_an_instance(Translator.current_tx().output, tracker.source):
        changes["source"] = None
    return original(tracker, **changes)


def _without_hooks(output: OutputGraph) -> contextlib.AbstractContextManager[object]:
    """The user's hooks on saved tensors would be given the compiler's fakes too."""
    if not (has_met_a_subclass(output) and has_saved_tensor_hooks()):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda fake: PACKED.of(output).setdefault(id(fake), fake), lambda fake: fake
    )


def _fake_result(original: Callable[..., object], node: object, tx: Translator, *args: Any, **kwargs: Any) -> object:
    with _without_hooks(tx.output):
        return original(node, tx, *args, **kwargs)


def _call_backend(original: Callable[..., object], output: OutputGraph, *args: Any) -> object:
    with _without_hooks(output):
        return original(output, *args)


def _leave_kernels_alone(original: Callable[..., None], output: OutputGraph) -> None:
    """After a break, Dynamo would compile the kernel of a custom operator as a frame. Later releases never do."""
    if has_met_a_subclass(output):
        for definition in list(torch._library.custom_ops.OPDEFS.values()):
            for kernel in definition._backend_fns.values():
                if isinstance(kernel, types.FunctionType):
                    never_a_root_frame(kernel)
    original(output)


def _pass_instances_by(
    original: Callable[..., object], mode: object, func: Any, types: object, args: Any = (), kwargs: Any = None
) -> object:
    """A graph's first call runs under a mode that fails on an instance, such as one that a hook is given."""
    if any(is_traced_class(type(each)) for each in tree_leaves((args, kwargs))):
        return func(*args, **(kwargs or {}))
    return original(mode, func, types, args, kwargs)


def _remove_device_marks(original: Callable[..., object], output: OutputGraph, gm: object, inputs: Any) -> object:
    """After an assignment to `.data`, Dynamo writes an attribute that is meant for a fake on the real tensor."""
    if is_ours(output):
        for each in inputs:
            if type(each) in (torch.Tensor, torch.nn.Parameter):
                vars(each).pop("fake_device", None)
    return original(output, gm, inputs)


def _load_attribute(original: Callable[..., None], tx: Translator, name: str) -> None:
    """From 2.14 Dynamo answers a graph break at a class's attribute with the value from before the call."""
    owner = tx.stack[-1]
    if is_class(owner) and is_a(cls := owner.realize(), Class) and (found := unbroken(cls.read)(tx, name)) is not None:
        tx.stack[-1] = found
    else:
        original(tx, name)


def mend_old_releases(seams: Seams) -> None:
    if RELEASE >= (2, 14):
        seams.wrap(InstructionTranslatorBase, "_load_attr", _load_attribute, ("self", "attr"))
    if (2, 14) <= RELEASE < (2, 16):
        seams.wrap(OutputGraph, "call_user_compiler", _remove_device_marks, ("self", "gm", "example_inputs"))
    if RELEASE < (2, 16) and (mode := getattr(runtime_wrappers, "_AnalyzeCustomOpInputOutputMode", None)):
        seams.wrap(mode, "__torch_dispatch__", never_a_root_frame(_pass_instances_by))
    if RELEASE < (2, 10) and hasattr(LazyVariableTracker, "set_name_hint"):
        seams.wrap(LazyVariableTracker, "set_name_hint", _set_name_hint)
    if "set_name_hint" in vars(TensorVariable):
        seams.wrap(TensorVariable, "set_name_hint", _name_node, ("self", "name"))
    if hasattr(InstructionTranslatorBase, "store_attr_graph_break"):
        seams.wrap(InstructionTranslatorBase, "store_attr_graph_break", _break_at_store, ("self", "inst"))
    if RELEASE < (2, 8):
        seams.wrap(symbolic_convert, "cleaned_instructions", _disassemble_once, ("code",))
        seams.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", never_a_root_frame(push_hooks))
        seams.wrap(torch._C._autograd, "_pop_saved_tensors_default_hooks", never_a_root_frame(pop_hooks))
    if RELEASE < (2, 16):
        seams.require(guards.GuardBuilder, "get")
        seams.wrap(guards.GuardBuilder, "__init__", _make_guard_builder, ("self",))
    if RELEASE == (2, 6):
        seams.wrap(OutputGraph, "compile_subgraph", _forget_path_for_floats, ("self", "tx"))
    if RELEASE < (2, 7):
        seams.wrap(guards.CheckFunctionManager, "compile_check_fn", _compile_checks, ("self", "builder"))
        seams.wrap(trace_rules, "check", _check_rules, ("obj", "is_inlined_call"))
    if RELEASE < (2, 6):
        seams.wrap(guards.GuardBuilder, "get_guard_manager_from_source", _find_manager, ("self", "source"))
        seams.wrap(ConstDictVariable, "clone", _clone_dict, ("self",))
        expected = ("self", "code_parts", "verbose_code_parts", "closure_vars")
        seams.wrap(guards.GuardBuilder, "add_python_lambda_leaf_guard_to_root", _add_shape_guard, expected)
    if RELEASE < (2, 5):
        seams.wrap(TensorVariable, "call_hasattr", _call_hasattr, ("self", "tx", "name"))
        for module in modules_that_run_fakes():
            seams.wrap(module, "get_fake_value", _fake_result, ("node", "tx"))
        seams.wrap(OutputGraph, "call_user_compiler", _call_backend, ("self", "gm"))
        seams.wrap(VariableBuilder, "wrap_module", _wrap_module, ("self", "value"))
        seams.wrap(NNModuleVariable, "call_method", _list_modules, ("self", "tx", "name", "args"))
        seams.wrap(OutputGraph, "call_cleanup_hooks", _leave_kernels_alone, ("self",))
