import contextlib

import pytest
import torch
from qlora_models import base_model, batch, four_bit, with_adapters
from subclass_zoo import Bare, Weight
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close
from wrapper_classes import FORMATS, by_rows, doubled

import dynamo_subclass_fix
from harness import needs_torch, run_python

pytestmark = needs_torch(2, 6, "subclass weights are not exported")
X, OTHER_X = torch.linspace(-9, 9, 192).view(3, 64), torch.linspace(7, -2, 320).view(5, 64)
ROWS = ({0: Dim("rows", min=2, max=64)},)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval()


def with_each(convert):
    model = layers()
    model[0], model[2] = convert(model[0]), convert(model[2])
    return model.eval()


class Applying(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            setattr(self, name, weight)

    def forward(self, x):
        return self.function(self, x)


class Scaling(nn.Parameter):
    """Its codes are int8, and its override reads a tensor from an attribute."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].data * args[1].steps, *args[2:])
        return super().__torch_function__(func, types, args, kwargs or {})


def scaling(weight):
    packed = Scaling((weight * 500).to(torch.int8), requires_grad=False)
    packed.steps = torch.linspace(0.001, 0.002, len(weight))[:, None]
    return packed


def eight_bit(linear, threshold):
    layer = pytest.importorskip("bitsandbytes", "0.46").nn.Linear8bitLt(
        linear.in_features, linear.out_features, has_fp16_weights=False, threshold=threshold
    )
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu")


def nf4(linear):
    pytest.importorskip("bitsandbytes", "0.46")
    return four_bit(linear, double_quant=True)


MODELS = {
    **{name: lambda f=make: dynamo_subclass_fix.convert_weights(layers(), f) for name, make in FORMATS.items()},
    "built in forward": lambda: Applying(lambda _, x: nn.functional.linear(x, by_rows(x[:2] + 1)) + by_rows(x).sum()),
    "written in forward": lambda: Applying(lambda _, x: by_rows(x).mul_(0.5) + 1),
    "plain subclass": lambda: dynamo_subclass_fix.convert_weights(layers(), scaling),
    "both kinds": lambda: nn.Sequential(MODELS["plain subclass"]()[0], MODELS["by_rows"]()[2]),
    "4-bit": lambda: with_each(nf4),
    "int8": lambda: with_each(lambda linear: eight_bit(linear, 0.0)),
    "int8 with outliers": lambda: with_each(lambda linear: eight_bit(linear, 6.0)),
}
LOADER = """
import importlib.util, sys, torch
if importlib.util.find_spec("bitsandbytes"):
    import bitsandbytes
x, wanted = torch.load(sys.argv[1])
for path, want in wanted.items():
    torch.testing.assert_close(torch.export.load(path).module()(x), want, msg=lambda text: f"{path}: {text}")
assert not [name for name in sys.modules if name.startswith("dynamo_subclass_fix")]
"""


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_program_gives_eagers_values_from_packed_weights(make, strict):
    model = make()
    before = {key: (id(weight), type(weight)) for key, weight in model.named_parameters()}
    program = export(model, (X,), dynamic_shapes=ROWS, strict=strict)
    assert {key: (id(weight), type(weight)) for key, weight in model.named_parameters()} == before
    assert_close(program.module()(OTHER_X), make()(OTHER_X))
    stored = [*program.state_dict.values(), *program.constants.values()]
    assert {type(tensor) for tensor in stored} <= {torch.Tensor, nn.Parameter}
    assert sum(tensor.nbytes for tensor in stored) < 0.45 * sum(weight.nbytes for weight in layers().parameters())


def test_programs_load_in_a_process_without_this_package(tmp_path):
    wanted = {}
    for name, make in MODELS.items():
        with contextlib.suppress(pytest.skip.Exception):
            torch.export.save(export(make(), (X,), dynamic_shapes=ROWS), path := str(tmp_path / f"{name}.pt2"))
            wanted[path] = make()(OTHER_X).detach()
    torch.save((OTHER_X, wanted), tmp_path / "wanted.pt")
    done = run_python("-c", LOADER, tmp_path / "wanted.pt")
    assert done.returncode == 0, done.stderr


def test_weights_are_named_after_their_places():
    assert set(export(MODELS["by_rows"]()[:1], (X,)).state_dict) == {"0.weight_codes", "0.weight_scale", "0.bias"}
    assert set(export(MODELS["plain subclass"]()[:1], (X,)).state_dict) == {"0.weight", "0.weight_steps", "0.bias"}


def test_language_model_with_adapters_is_exported():
    pytest.importorskip("peft")
    model, ids = with_adapters(base_model(nf4)).eval(), batch()["input_ids"]
    program = export(model, (), {"input_ids": ids, "use_cache": False})
    assert_close(program.module()(input_ids=ids + 0, use_cache=False).logits, model(input_ids=ids).logits)


def test_buffer_is_written_by_the_program_and_not_by_export():
    for weight in (Weight(torch.ones(64)), nn.Parameter(doubled(64), False)):
        model = Applying(lambda self, x: x * self.weight * self.count.add_(1), weight=weight)
        model.register_buffer("count", torch.zeros(()))
        run = export(model, (X,)).module()
        assert model.count == 0
        assert_close([run(X), run(X)], [X * weight, X * weight * 2])


def test_branch_on_a_dynamic_size_is_refused_as_for_plain_weights():
    model = Applying(lambda self, x: x * self.weight if len(x) < 4 else x, weight=Weight(torch.ones(64)))
    with pytest.raises(Exception, match="Constraints violated"):
        export(model, (X,), dynamic_shapes=ROWS)


@torch.library.custom_op("test_subclass_export::scaled", mutates_args=())
def scaled(weight: torch.Tensor) -> torch.Tensor:
    return weight * getattr(weight, "scale", 1)


scaled.register_fake(torch.empty_like)
raw = dynamo_subclass_fix.opaque(lambda x: x + x.data_ptr() % 1, like=torch.empty_like)
REFUSALS = {
    "it is not one graph": lambda self, x: x * self.weight if x.sum() > 0 else x,
    "it returns a Bare": lambda self, x: (x * self.weight).as_subclass(Bare),
    "it returns a ByRows": lambda self, x: by_rows(x * self.weight),
    "cannot be exported. Make it a": lambda self, x: raw(x * self.weight),
    "only the values of a Weight": lambda self, x: x * scaled(self.weight),
}


@pytest.mark.parametrize(("reason", "function"), REFUSALS.items(), ids=REFUSALS)
def test_what_cannot_be_exported_says_why(reason, function):
    with pytest.raises(RuntimeError, match=reason):
        export(Applying(function, weight=Weight(torch.ones(64), False, scale=2.0)), (X,))


@pytest.mark.parametrize("strict", [False, True])
def test_program_without_a_subclass_is_unchanged(strict):
    with dynamo_subclass_fix.disabled():
        stock = export(layers(), (X,), strict=strict)
    assert str(export(layers(), (X,), strict=strict)) == str(stock)
    with pytest.raises(Exception, match="cannot be multiplied|same reduction dim"):
        export(layers(), (X.t(),), strict=strict)


def test_trained_weight_keeps_its_gradient_unless_the_model_stops_some():
    def scaled(model, x):
        return x * model.weight * model.gain

    def partly_stopped(model, x):
        with torch.no_grad():
            stopped = model.gain * 2
        return scaled(model, x) * stopped

    weights = {"weight": Weight(torch.ones(64), requires_grad=False), "gain": nn.Parameter(torch.ones(64))}
    exported = export(Applying(scaled, **weights), (X,)).module()
    assert_close(torch.autograd.grad(exported(X).sum(), exported.gain), [X.sum(0)])
    assert not export(Applying(partly_stopped, **weights), (X,)).module()(X).requires_grad


def test_export_leaves_no_hook_on_other_modules():
    export(MODELS["plain subclass"](), (X,), dynamic_shapes=ROWS)
    assert not nn.modules.module._global_buffer_registration_hooks


@pytest.mark.parametrize("strict", [False, True])
def test_model_that_asks_for_a_weights_class_gets_eagers_answer(strict):
    class Marked(nn.Parameter):
        pass

    def program(model, x):
        first, second = (model.b, model.a) if isinstance(model.a, Marked) else (model.a, model.b)
        return x * first + second

    model = Applying(program, a=Marked(torch.full((64,), 2.0)), b=nn.Parameter(torch.full((64,), 3.0)))
    assert_close(export(model, (X,), strict=strict).module()(X), model(X))


def test_buffer_that_is_assigned_changes_in_the_program_and_not_in_the_model():
    def program(model, x):
        model.total = model.total + x.mean(0)
        return x * model.weight + model.total, model.fixed

    def make():
        model = Applying(program, weight=Weight(torch.full((64,), 2.0), requires_grad=False))
        model.register_buffer("total", torch.zeros(64))
        model.register_buffer("fixed", torch.ones(2))
        return model

    model, eager = make(), make()
    exported = export(model, (X,)).module()
    assert not model.total.any()
    assert_close([exported(X), exported(X)], [eager(X), eager(X)])


def test_hook_on_the_model_itself_sees_its_weight():
    model = MODELS["by_rows"]()[0]
    model.register_forward_pre_hook(lambda layer, given: (given[0].to(layer.weight.dtype) * 2,))
    assert_close(export(model, (X,)).module()(X), model(X))


def test_int8_layer_in_training_mode():
    model = MODELS["int8"]().train()
    assert_close(export(model, (X,)).module()(X), model(X))
