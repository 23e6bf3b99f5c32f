"""Plain tensors beside an instance. Stock torch is right about them there, as it breaks the graph at the instance."""

import copy

import pytest
import torch
from subclass_zoo import Bare, Recording, of, plain, weight

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")


@pytest.mark.parametrize("watch", ["retain_grad", "register_hook"])
def test_activation_that_is_watched_after_its_use_sees_the_whole_gradient(same_as_eager, watch):
    def program(w, x):
        hidden = x.sin()
        result = hidden * w
        hidden.retain_grad() if watch == "retain_grad" else hidden.register_hook(lambda grad: grad * 3)
        return hidden, result

    def case(compile):
        x = plain().requires_grad_()
        hidden, result = compile(program)(weight()(), x)
        result.sum().backward()
        return x.grad, hidden.grad if hidden.retains_grad else None

    same_as_eager(case, graphs=None)


def test_replaced_dictionary_is_read(same_result):
    def program(w, x):
        x.__dict__ = dict(vars(w))
        return x * getattr(x, "scale", 3)

    same_result(program, weight(scale=2.0), plain, graphs=None)


def test_view_of_an_input_under_no_grad_passes_no_gradient(same_as_eager):
    def program(x):
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            return x.view(9)

    def case(compile):
        x, other = of(Bare)().requires_grad_(), torch.ones(9, requires_grad=True)
        (compile(program)(x) * other).sum().backward()
        return x.grad, other.grad

    same_as_eager(case, graphs=None)


def test_view_of_overlapping_inputs_is_returned_after_a_write(same_as_eager):
    def program(a, b):
        values = b.as_subclass(torch.Tensor)
        values[0] = 2
        return values, a + b

    def case(compile):
        a = torch.Tensor._make_subclass(Bare, plain())
        return compile(program)(a, torch.Tensor._make_subclass(Bare, a.data)), a

    same_as_eager(case, graphs=None)


def test_assigned_data_moves_no_version(same_as_eager):
    def program(w, x):
        squared = w * w
        x.data = w.data
        return squared

    def case(compile):
        x = plain()
        return compile(program)(weight()(), x), x, x._version

    same_as_eager(case, graphs=None)


def test_copy_in_inference_mode_is_an_inference_tensor(same_as_eager):
    def case(compile):
        instance, x = of(Bare)(), plain()
        with torch.inference_mode():
            return compile(lambda instance, x: (instance * 2, copy.copy(x)))(instance, x)[1].is_inference()

    same_as_eager(case, graphs=None)


def test_spreading_an_instance_asks_for_its_length(same_as_eager):
    def case(compile):
        x = of(Recording)()
        Recording.calls.clear()
        compile(lambda x: [*x])(x)
        return list(Recording.calls)

    same_as_eager(case)


@pytest.mark.parametrize("sharing", [(True, False), (False, True)])
def test_plain_tensor_that_shares_an_instances_dictionary_sees_its_writes(same_as_eager, sharing):
    def program(w, x):
        w.scale += 1
        return w * x.scale

    def case(compile):
        run, seen = compile(program), []
        for is_shared in sharing:
            w, x = weight()(), plain()
            x.__dict__ = w.__dict__ if is_shared else {"scale": w.scale}
            seen.append(run(w, x))
        return seen

    same_as_eager(case, graphs=None)


def test_graph_may_return_a_number_that_changes_between_calls(same_result):
    def program(x):
        x.count += 1
        return x * x.count

    same_result(program, of(Bare, count=1), calls=2, graphs=2)


def test_view_of_an_input_that_overlaps_another_has_its_own_strides_after_a_write(same_as_eager):
    def program(a, b):
        b[0] = 2
        return torch.as_tensor(a) * 1, torch.einsum("ij->ji", b)

    def case(compile):
        a = torch.Tensor._make_subclass(Bare, plain())
        return compile(program)(a, a.t())

    same_as_eager(case, graphs=None)


def test_averages_are_swapped_in_within_a_loop(same_as_eager):
    def case(compile):
        weights = {"weight": weight()(), "bias": torch.nn.Parameter(plain())}
        averages, backups = {name: plain() for name in weights}, {}

        def swap():
            for name, each in weights.items():
                backups[name] = each.data
                each.data = averages[name]

        compile(swap)()
        return weights, backups

    same_as_eager(case, graphs=None)
