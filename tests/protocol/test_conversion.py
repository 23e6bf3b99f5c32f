import pytest
import torch
from torch import nn
from wrapper_classes import ByRows, by_rows, nibbles

from dynamo_subclass_fix import convert_weights


def model():
    made = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 6))
    made[3].weight = made[0].weight
    return made


def kinds(made):
    return [type(layer.weight) is ByRows for layer in made]


def test_linear_layers_are_converted_and_ties_kept():
    made = convert_weights(model(), by_rows)
    assert (kinds(made), made[0].weight is made[3].weight, made[1].weight.requires_grad) == ([True] * 4, True, False)
    assert made(torch.tensor([1, 2])).shape == (2, 6)


def test_selection_is_by_module_and_name():
    assert kinds(convert_weights(model(), by_rows, lambda module, name: name == "2")) == [False, False, True, False]


@pytest.mark.parametrize(
    ("factory", "select", "message"),
    [
        (nibbles, None, r"fails on `2.weight`, of shape \(4, 5\)"),
        (lambda weight: None, None, "must return a tensor"),
        (by_rows, lambda module, name: False, "No module"),
        (by_rows, lambda module, name: True, "Sequential has no such parameter"),
    ],
)
def test_failure_names_the_weight_and_changes_nothing(factory, select, message):
    made = model()
    with pytest.raises((TypeError, ValueError), match=message):
        convert_weights(made, factory, select)
    assert {type(layer.weight) for layer in made} == {nn.Parameter}


def test_weight_is_not_converted_twice():
    with pytest.raises(ValueError, match="is a ByRows already"):
        convert_weights(convert_weights(model(), by_rows), by_rows)


def test_wrapper_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"gives the shape \(2, 8\), not \(4, 8\)"):
        convert_weights(nn.Linear(8, 4), lambda weight: by_rows(weight[:2]))
