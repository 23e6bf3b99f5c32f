import pytest
import torch

utils = pytest.importorskip("trl.trainer.utils")
EVERYTHING = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.mark.parametrize(
    ("wanted", "has_ids", "is_head_trained", "autocast"),
    [((), False, False, False), (EVERYTHING, True, True, False), (("entropy",), False, True, True)],
)
def test_scores_and_gradients_are_the_librarys(same_as_eager, wanted, has_ids, is_head_trained, autocast):
    def program(hidden, weight, bias, targets, ids):
        with torch.autocast("cpu", enabled=autocast):
            scores = utils._ChunkedLogProbFunction.apply(
                hidden, weight, bias, targets, 0.7, 8, 30.0, 1.5, wanted, ids, ids
            )
        return (scores[0].mul_(2), *scores[1:])

    def case(compile):
        hidden, targets = torch.randn(5, 4, requires_grad=True), torch.arange(5)
        weight, bias = (torch.randn(shape, requires_grad=is_head_trained) for shape in ((20, 4), (20,)))
        ids = torch.stack([targets, targets + 9], dim=1) if has_ids else None
        scores = compile(program)(hidden, weight, bias, targets, ids)
        sum(each.square().sum() for each in scores if each is not None and each.requires_grad).backward()
        return scores, hidden.grad, weight.grad, bias.grad

    same_as_eager(case)
