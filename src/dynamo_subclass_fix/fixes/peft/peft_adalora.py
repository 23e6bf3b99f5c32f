"""Pass over `tensor.requires_grad = False` where it changes nothing, as in AdaLoRA's penalty on each adapter."""

from __future__ import annotations

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import TensorVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.libraries import package_of
from dynamo_subclass_fix.torch_api.trackers import Translator, known_value


def install(seams: Seams) -> None:
    precede_instruction(seams, "STORE_ATTR", _set_attribute)


def _set_attribute(tx: Translator, instruction: Instruction) -> bool:
    if instruction.argval != "requires_grad" or package_of(tx) != "peft":
        return False
    flag, tensor = (tracker.realize() for tracker in tx.stack[-2:])
    if type(tensor) is not TensorVariable or known_value(flag) is not False:
        return False
    if tensor.as_proxy().node.meta["example_value"].requires_grad:
        return False
    tx.popn(2)
    return True
