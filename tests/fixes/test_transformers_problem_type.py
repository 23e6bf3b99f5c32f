import pytest
import torch

from harness import needs_torch

losses = pytest.importorskip("transformers.loss.loss_utils")
transformers = pytest.importorskip("transformers")
pytestmark = needs_torch(2, 6, "the patch is not available")


def loss_of(config, labels, logits):
    return losses.ForSequenceClassificationLoss(labels=labels, pooled_logits=logits, config=config)


def test_each_configuration_chooses_from_its_own_labels(same_as_eager):
    def case(compile):
        run, seen = compile(loss_of), []
        for labels in (torch.tensor([0, 2]), torch.rand(2, 3)):
            config = transformers.BertConfig(num_labels=3)
            seen += [run(config, labels, torch.randn(2, 3)) for _ in range(2)]
            seen.append(config.problem_type)
        return seen

    same_as_eager(case, graphs=2)


def test_program_that_reads_it_first_sees_none(same_as_eager):
    def kind_of(config):
        return config.problem_type

    def program(config, logits):
        return kind_of(config), loss_of(config, torch.tensor([0, 2]), logits)

    def case(compile):
        run, config = compile(program), transformers.BertConfig(num_labels=3)
        return [run(config, torch.randn(2, 3)) for _ in range(2)]

    same_as_eager(case, graphs=None)
