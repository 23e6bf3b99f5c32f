"""Store `config.problem_type` while a classifier is traced.

Its first call works that out from the labels and stores it. Up to torch 2.6 no configuration can be written to in
traced code, and later the store fails the graph's own guards at the second step.
"""

from __future__ import annotations

from torch._dynamo.bytecode_transformation import Instruction

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.compilation import has_failed, restart, site_of
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.sources import is_in_frame, value_in
from dynamo_subclass_fix.torch_api.trackers import Translator

_NAME = "problem_type"


def install(seams: Seams) -> None:
    def store(tx: Translator, instruction: Instruction) -> bool:
        if instruction.argval == _NAME and package_of(tx) == "transformers" and _store_for_good(tx):
            seams.count_use()
            restart(tx, [(_NAME, site_of(tx))], "the model has chosen its problem type")
        return False

    precede_instruction(seams, "STORE_ATTR", store)


def _store_for_good(tx: Translator) -> bool:
    value, owner = (tracker.realize() for tracker in tx.stack[-2:])
    if owner.source is None or not is_in_frame(owner.source) or not value.is_python_constant():
        return False
    if tx.output.export or has_failed(tx, (_NAME, site_of(tx))) or _may_be_read_by_the_program(tx):
        return False
    config = value_in(tx, owner.source)
    if tx.output.side_effects.has_pending_mutation_of_attr(owner, _NAME) or getattr(config, _NAME, "") is not None:
        return False
    setattr(config, _NAME, value.as_python_constant())
    return True


def _may_be_read_by_the_program(tx: Translator) -> bool:
    """Traced again, code that runs before the store would see its value too early."""
    others = [frame.f_code for frame in frames_of(tx) if package_of(frame) != "transformers"]
    if any(_NAME in (*code.co_names, *code.co_consts) for code in others):
        return True
    readers = (guard.user_stack[-1] for guard in tx.output.guards if guard.user_stack and _NAME in guard.name)
    return any(reader.filename != tx.f_code.co_filename for reader in readers)
