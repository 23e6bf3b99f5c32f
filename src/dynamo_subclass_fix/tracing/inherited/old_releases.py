"""Which releases have which of these faults."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert, variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.lists import DequeVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction, wrap_instruction
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.trackers import Original
from dynamo_subclass_fix.tracing.inherited import (
    caches,
    containers,
    equality,
    iteration,
    iterators,
    loops,
    metaclasses,
    module_hooks,
    numbers,
    objects,
    strings,
    unfinished,
    weights,
)

_CALL = ("self", "tx", "args", "kwargs")
_METHOD_CALL = ("self", "tx", "name")

#: The mend of each built-in function that needs one.
_BUILTINS: dict[object, Callable[..., VariableTracker]] = {
    **dict.fromkeys((round, min, max, operator.mul), numbers.compute),
    **dict.fromkeys((operator.eq, operator.ne), equality.compare),
}
if RELEASE < (2, 16):
    _BUILTINS.update(dict.fromkeys((reversed, *iteration.STEP_BY_STEP), iterators.make_iterator))
    _BUILTINS.update(dict.fromkeys(list[object]((str, repr, getattr)), strings.read_message))
    _BUILTINS[operator.getitem] = numbers.index_range
if RELEASE < (2, 14):
    _BUILTINS.update(dict.fromkeys((operator.add, operator.iadd, *containers.IN_PLACE), containers.operate))
if RELEASE < (2, 5):
    _BUILTINS[map] = iterators.put_off_mapping


def _call_builtin(original: Original, builtin: Any, *call: object) -> VariableTracker:
    mend = _BUILTINS.get(builtin.fn)
    return original(builtin, *call) if mend is None else mend(original, builtin, *call)


def mend_inherited_faults(seams: Seams) -> None:
    cached = variables.UserFunctionVariable if RELEASE < (2, 5) else variables.functions.WrapperUserFunctionVariable
    seams.wrap(cached, "call_function", caches.call_cached, _CALL)
    seams.wrap(variables.UserDefinedClassVariable, "call_function", metaclasses.construct, _CALL)
    seams.wrap(variables.SuperVariable, "call_method", metaclasses.construct_through_super, _METHOD_CALL)
    seams.wrap(variables.NumpyVariable, "call_function", objects.draw_with_numpy, _CALL)
    seams.wrap(variables.ctx_manager.ContextWrappingVariable, "call_function", unfinished.decorate, _CALL)
    precede_instruction(seams, "IS_OP", containers.compare_identities)
    precede_instruction(seams, "IS_OP", numbers.compare_identities)
    seams.wrap(variables.BuiltinVariable, "call_function", _call_builtin, _CALL)
    seams.wrap(variables.misc.StringFormatVariable, "create", strings.make_string)
    for iterating in ("GET_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX"):
        precede_instruction(seams, iterating, equality.order_top)
    if hasattr(symbolic_convert.InstructionTranslatorBase, "_format_value"):
        field = strings.format_by_value if RELEASE < (2, 14) else strings.format_field
        seams.wrap(symbolic_convert.InstructionTranslatorBase, "_format_value", field, ("self", "fmt_spec", "flags"))
    else:
        precede_instruction(seams, "FORMAT_VALUE", strings.precede_field)
    if RELEASE >= (2, 5):
        seams.wrap(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", module_hooks.guard_hooks, ("self", "guard"))
    if (2, 5) <= RELEASE < (2, 12):
        from torch._C._dynamo.guards import GuardManager  # On 2.4 this is no module.

        seams.wrap(GuardManager, "dict_getitem_manager", weights.guard_item)
    if (2, 5) <= RELEASE < (2, 16):
        seams.wrap(variables.misc.RandomVariable, "call_method", objects.draw, _METHOD_CALL)
    if RELEASE < (2, 16):
        seams.wrap(DequeVariable, "call_method", containers.call_deque, _METHOD_CALL)
        wrap_instruction(seams, "UNPACK_EX", iterators.unpack_with_a_list)
        for spreading in ("LIST_EXTEND", "SET_UPDATE", "UNPACK_SEQUENCE", "CALL_FUNCTION_EX"):
            precede_instruction(seams, spreading, iterators.use_up_spread)
        seams.wrap(symbolic_convert.InstructionTranslatorBase, "call_function", loops.make_reader, ("self", "fn"))
        wrap_instruction(seams, "GET_ITER", loops.start_loop)
        precede_instruction(seams, "FOR_ITER", loops.precede_step)
        precede_instruction(seams, "LOAD_ATTR", containers.read_bound)
    if RELEASE < (2, 14):
        seams.wrap(variables.UserDefinedObjectVariable, "method_setattr_standard", objects.assign, _METHOD_CALL)
    if RELEASE < (2, 8):
        seams.wrap(variables.GetAttrVariable, "call_function", containers.view_dictionary, _CALL)
        seams.wrap(variables.DefaultDictVariable, "reconstruct", containers.rebuild_defaultdict, ("self", "codegen"))
    if RELEASE >= (2, 7):
        maker = vars(variables.functions)["LocalGeneratorFunctionVariable"]
        seams.wrap(maker, "call_function", unfinished.make_finishing, _CALL)
    else:
        from dynamo_subclass_fix.tracing.inherited import generators  # Later releases lack what it builds on.

        seams.wrap(symbolic_convert.InliningGeneratorInstructionTranslator, "run", generators.put_off, ("self",))
        seams.wrap(
            symbolic_convert.InliningInstructionTranslator, "inline_call_", generators.make_generator, ("parent",)
        )
        seams.wrap(
            symbolic_convert.InstructionTranslatorBase, "call_function", generators.pass_generators, ("self", "fn")
        )
    seams.wrap(symbolic_convert.InstructionTranslatorBase, "call_function", iterators.read_lazily, ("self", "fn"))
    if RELEASE < (2, 6):
        seams.wrap(variables.SuperVariable, "var_getattr", metaclasses.read_through_super, _METHOD_CALL)
        seams.wrap(DequeVariable, "reconstruct", containers.rebuild_deque, ("self", "codegen"))
    if RELEASE < (2, 5):
        seams.wrap(OutputGraph, "call_user_compiler", weights.guard_built_in, ("self", "gm"))
        seams.wrap(variables.ListVariable, "getitem_const", containers.copy_slice, ("self", "arg"))
        seams.wrap(variables.UserDefinedObjectVariable, "var_getattr", objects.read_missing, _METHOD_CALL)
        seams.wrap(PyCodegen, "__call__", caches.load_cache, ("self", "value"))
