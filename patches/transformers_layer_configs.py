"""To make a cache, transformers 5 zips a sequence that has only `__len__` and `__getitem__`."""

from collections.abc import Sequence

import torch
import transformers  # noqa: F401

import dynamo_subclass_fix  # noqa: F401


class LayerConfigs(Sequence):
    __module__ = "transformers.configuration_utils"

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError
        return index + 1


def program(x):
    layer_types, layer_configs = ["full", "sliding"], LayerConfigs()
    for layer_type, window in zip(layer_types, layer_configs):
        x = x + len(layer_type) * window
    return x


def main():
    x = torch.ones(2)
    torch.testing.assert_close(torch.compile(program, backend="eager", fullgraph=True)(x), program(x))


if __name__ == "__main__":
    main()
