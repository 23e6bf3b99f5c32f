"""Under accelerate's device hooks, torch 2.4 can trace neither `hasattr` of a dict nor a slice of a `ModuleList`."""

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import dynamo_subclass_fix  # noqa: F401


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3))

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x)
        return x


def main():
    model, x = Model(), torch.ones(2)
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    torch.testing.assert_close(torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x), model(x))


if __name__ == "__main__":
    main()
