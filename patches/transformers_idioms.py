"""transformers 5 calls a function that older releases of torch lack, inside a `try`."""

import torch
import transformers  # noqa: F401
from _libraries import as_code_of

import dynamo_subclass_fix  # noqa: F401


def is_exporting():
    try:
        return torch.compiler.is_exporting()
    except Exception:  # noqa: BLE001 - as transformers has it
        return False


def main():
    ask = as_code_of("transformers", is_exporting)

    def program(x):
        return x if ask() else x + 1

    x = torch.ones(2)
    torch.testing.assert_close(torch.compile(program, backend="eager", fullgraph=True)(x), x + 1)


if __name__ == "__main__":
    main()
