"""AdaLoRA sets `requires_grad = False` on an identity matrix that has no gradient anyway."""

import peft  # noqa: F401
import torch
from _libraries import as_code_of

import dynamo_subclass_fix  # noqa: F401


def penalty(adapter):
    I = torch.eye(2)  # noqa: E741 - as peft has it
    I.requires_grad = False
    return torch.norm(adapter @ adapter.T - I)


def main():
    eager, adapter = as_code_of("peft", penalty), torch.randn(2, 4, requires_grad=True)
    torch.testing.assert_close(torch.compile(eager, backend="aot_eager", fullgraph=True)(adapter), eager(adapter))


if __name__ == "__main__":
    main()
