"""Store `config.problem_type` while a classifier is traced.

Its first call works that out from the labels and stores it. Up to torch 2.6 no configuration can be written to in
traced code, and later the store fails the graph's own guards at the second step.
"""

from __future__ import annotations

from collections.abc import Callable

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, restart, site_of
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.sources import is_in_frame, value_in
from dynamo_subclass_fix.torch_api.trackers import Translator

_NAME = "problem_type"
_PROGRAM_NAMES_IT = Note("problem_type is named", bool)


def install(seams: Seams) -> None:
    def store(tx: Translator, instruction: Instruction) -> bool:
        if instruction.argval == _NAME and package_of(tx) == "transformers" and _store_for_good(tx):
            seams.count_use()
            restart(tx, [(_NAME, site_of(tx))], "the model has chosen its problem type")
        return False

    precede_instruction(seams, "STORE_ATTR", store)
    seams.wrap(OutputGraph, "push_tx", _enter_function, expects=("self", "tx"))


def _enter_function(original: Callable[..., object], output: OutputGraph, tx: Translator) -> object:
    """After the store the frame is traced again, and the program's own code would see the value too early."""
    if _NAME in (*tx.f_code.co_names, *tx.f_code.co_consts) and package_of(tx) != "transformers":
        _PROGRAM_NAMES_IT.set(output, True)
    return original(output, tx)


def _store_for_good(tx: Translator) -> bool:
    value, owner = (tracker.realize() for tracker in tx.stack[-2:])
    if owner.source is None or not is_in_frame(owner.source) or not value.is_python_constant():
        return False
    if tx.output.export or has_failed(tx, (_NAME, site_of(tx))) or _PROGRAM_NAMES_IT.peek(tx.output):
        return False
    config = value_in(tx, owner.source)
    if tx.output.side_effects.has_pending_mutation_of_attr(owner, _NAME) or getattr(config, _NAME, "") is not None:
        return False
    setattr(config, _NAME, value.as_python_constant())
    return True
