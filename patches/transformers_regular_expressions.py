"""transformers 4.46 and 4.47 search the name of the model's class for its loss function in every forward pass."""

import re

import torch
import transformers  # noqa: F401
from _libraries import as_code_of

import dynamo_subclass_fix  # noqa: F401


def find_loss_type(loss_groups, name):
    return re.findall(loss_groups, name)[0]


def main():
    find = as_code_of("transformers", find_loss_type)

    def program(x):
        return x + len(find("(ForMaskedLM|ForCausalLM)", "LlamaForCausalLM"))

    x = torch.ones(2)
    torch.testing.assert_close(torch.compile(program, backend="eager", fullgraph=True)(x), program(x))


if __name__ == "__main__":
    main()
