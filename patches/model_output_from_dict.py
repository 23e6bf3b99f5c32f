"""accelerate rebuilds a model's output from a dict. Up to torch 2.6, its first field is then that whole dict."""

import torch
import transformers.file_utils  # noqa: F401 - where torch 2.4 looks for ModelOutput
from transformers.modeling_outputs import CausalLMOutput

import dynamo_subclass_fix  # noqa: F401


def loss_of(x):
    return CausalLMOutput({"loss": x.sum(), "logits": x}).loss


def main():
    x = torch.ones(2)
    loss = torch.compile(loss_of, backend="eager", fullgraph=True)(x)
    assert not isinstance(loss, dict), "output.loss is a dict of all the outputs"
    torch.testing.assert_close(loss, loss_of(x))


if __name__ == "__main__":
    main()
