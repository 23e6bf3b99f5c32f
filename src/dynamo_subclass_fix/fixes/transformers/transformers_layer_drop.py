"""Trace `if torch.rand([]) < self.layerdrop:` where that probability is 0, as it is by default.

No number that `rand` gives is below 0. It is drawn all the same, so that later random numbers are eager's.
"""

from __future__ import annotations

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.trackers import Translator, call_pinned, const, pinned

_DRAWS: Note[list[VariableTracker]] = Note("drawn", list)


def install(seams: Seams) -> None:
    precede_instruction(seams, "COMPARE_OP", _compare)


def _compare(tx: Translator, instruction: Instruction) -> bool:
    if instruction.argval != "<" or package_of(tx) != "transformers":
        return False
    drawn, probability = (tracker.realize() for tracker in tx.stack[-2:])
    if not (_is_one_draw(drawn) and tx.output.is_root_tracer() and _is_zero(tx, probability)):
        return False
    draws = _DRAWS.of(tx.output)
    draws.append(drawn)
    call_pinned(tx, _keep, pinned(tx, _KEEPER), *draws)
    tx.popn(2)
    tx.push(const(False))
    return True


def _is_one_draw(tracker: VariableTracker) -> bool:
    if type(tracker) is not TensorVariable:
        return False
    node = tracker.as_proxy().node
    return node.target is torch.rand and node.meta["example_value"].dim() == 0 and not node.users


def _is_zero(tx: Translator, number: VariableTracker) -> bool:
    if isinstance(number, SymNodeVariable):
        return bool(number.sym_num == 0)
    return number.is_python_constant() and number.as_python_constant() == 0


class _Keeper:
    draws: tuple[torch.Tensor, ...] = ()


_KEEPER = _Keeper()


def _keep(keeper: _Keeper, *draws: torch.Tensor) -> None:
    """Compilers drop a draw that nobody reads, but not one that the graph must return."""
    keeper.draws = draws
