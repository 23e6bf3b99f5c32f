"""Steps that only copy a tensor. Inductor may drop one, and use the original in place of its result."""

from __future__ import annotations

from torch.fx import Node

from dynamo_subclass_fix.torch_api.targets import bare_name, targets_of
from dynamo_subclass_fix.torch_api.tensors import tensors_of

_OVERWRITING = ("copy", "setitem")
_COPYING = ("clone", "to", "repeat", "pad", "cat", "stack")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "truediv": 1, "pow": 1}


def copied_by(node: Node) -> Node | None:
    """The operand whose values the step gives unchanged, or writes over a whole tensor."""
    name, operands = bare_name(node), [each for each in node.all_input_nodes if tensors_of(each)]
    if name in _NEUTRAL:
        varying = [each for each in operands if not _is_filled(each)]
        operands = varying if varying != operands or _NEUTRAL[name] in node.args else []
    elif name in _OVERWRITING:
        operands = operands[1:]
    elif name not in _COPYING:
        return None
    fakes = tensors_of(*operands, *(targets_of(node) or [node]))
    is_alike = len({(fake.dtype, fake.device, str(fake.numel())) for fake in fakes}) == 1
    return operands[0] if len(operands) == 1 and len(fakes) == 2 and is_alike else None


def _is_filled(node: Node) -> bool:
    return not {"zeros", "ones", "full"}.isdisjoint(bare_name(node).split("_"))
