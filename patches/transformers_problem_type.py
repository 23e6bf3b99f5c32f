"""A classifier stores its `problem_type` in the configuration during its first call."""

import torch
import transformers
from transformers.loss.loss_utils import ForSequenceClassificationLoss

import dynamo_subclass_fix  # noqa: F401


def main():
    config, labels, logits = transformers.BertConfig(num_labels=3), torch.tensor([0, 2]), torch.randn(2, 3)

    def loss(logits):
        return ForSequenceClassificationLoss(labels=labels, pooled_logits=logits, config=config)

    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    compiled(logits)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(compiled(logits), loss(logits))
    assert config.problem_type == "single_label_classification"


if __name__ == "__main__":
    main()
