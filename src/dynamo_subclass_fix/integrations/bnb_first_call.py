"""For the patches that make the lasting changes of a bitsandbytes layer's first call just before it is traced."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_subclass_fix.compat.frame_entry import TracedCall


def is_one_of_many(call: TracedCall, patch_name: str, layer: Any, *details: object) -> bool:
    """Whether this code was compiled before for a layer just like this one, as when each block is compiled alone.

    If each were changed, each would fail the guards and be compiled again. One more graph serves them as they are.
    """
    place = (call.argument("self").source, layer.in_features, layer.out_features, *details)
    met = call.notes(patch_name)
    is_repeat = place in met
    met.add(place)
    return is_repeat and call.serves_other_modules("self")


def replace_data(layer: torch.nn.Module, name: str, data: torch.Tensor) -> None:
    """Give a parameter new data in a way that code compiled earlier will notice."""
    getattr(layer, name).data = data
    # Guards may skip the tensors of a dictionary that has not been written to since they last passed.
    parameters = layer._parameters
    if name in parameters:
        parameter, parameters[name] = parameters[name], None
        parameters[name] = parameter
