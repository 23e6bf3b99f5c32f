"""Steps that eager accepts, and whose results it refuses to use later."""

import re

import pytest
import torch
import torch.utils.checkpoint


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return re.sub(r"^Output 0 of \w+ ", "", str(error))[:40]  # The steps have other names.
    return None


class Spreading(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_backward_raises_after_a_write_to_a_list_with_a_saved_tensor(same_as_eager):
    def program(a, b):
        product = -a * b
        torch._foreach_mul_([b], 2)
        return product

    def case(compile):
        a, b = torch.ones(2).as_subclass(Spreading).requires_grad_(), torch.ones(2).as_subclass(Spreading)
        return error_of(compile(program)(a, b).sum().backward), a.grad

    same_as_eager(case, graphs=None)


def test_view_from_a_reentrant_checkpoint_is_stale_after_an_unrecorded_write(same_as_eager):
    def program(x, w):
        result = torch.utils.checkpoint.checkpoint(torch.mul, x, w, use_reentrant=True)
        with torch.no_grad():
            result.mul_(2)
        return result

    def case(compile):
        result = compile(program)(torch.ones(2, requires_grad=True), torch.ones(2).as_subclass(Spreading))
        return error_of(lambda: result.grad_fn)

    same_as_eager(case, graphs=None)


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_view_of_a_weight_is_stale_after_a_write_in_inference_mode(same_as_eager):
    class Trained(torch.nn.Parameter):
        pass

    def case(compile):
        w = Trained(torch.ones(2))
        with torch.inference_mode():
            view = compile(lambda w: w.as_subclass(torch.Tensor).mul_(2))(w)
        return view.requires_grad, error_of(lambda: view.grad_fn)

    same_as_eager(case, graphs=None)


def test_result_has_no_version_in_inference_mode(same_as_eager):
    def case(compile):
        program, w = compile(lambda w: w + (w * 2)._version), torch.ones(2).as_subclass(Spreading)
        with torch.no_grad():
            result = program(w)
        with torch.inference_mode():
            return result, error_of(lambda: program(w))

    same_as_eager(case, graphs=None)
