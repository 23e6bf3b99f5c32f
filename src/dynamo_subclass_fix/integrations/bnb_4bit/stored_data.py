"""Give a layer's parameter new data in a way that code compiled earlier will notice."""

import torch


def replace_data(layer: torch.nn.Module, name: str, data: torch.Tensor) -> None:
    getattr(layer, name).data = data
    # Guards may skip the tensors of a dictionary that has not been written to since they last passed.
    parameters = layer._parameters
    if name in parameters:
        parameter, parameters[name] = parameters[name], None
        parameters[name] = parameter
