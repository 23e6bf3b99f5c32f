import copy
import io

import pytest
import torch
from qat_models import Gated, batch, check, folded, prepare, train, without_ties
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch

pytestmark = [needs_torch(2, 1, "QAT is not patched"), pytest.mark.filterwarnings("ignore")]
INDUCTOR = pytest.param("inductor", marks=pytest.mark.inductor)
SLOW_INDUCTOR = pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])
PER_CHANNEL = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "quant_min": -128, "quant_max": 127}


def with_weight_quantiser(factory):
    activation = quantization.get_default_qat_qconfig("x86").activation
    return quantization.QConfigMapping().set_global(quantization.QConfig(activation, factory))


@pytest.mark.parametrize(
    ("backend", "fullgraph"),
    [("aot_eager", True), ("aot_eager", False), pytest.param("inductor", True, marks=pytest.mark.inductor)],
)
def test_folded_batch_norm_has_eagers_gradients(backend, fullgraph):
    def scenario(compile):
        model = prepare(folded())
        return train(model, compile(model))

    assert len(check(scenario, backend, fullgraph)) == 1


@pytest.mark.parametrize("version", [1, 0], ids=["fused", "unfused"])
@pytest.mark.parametrize("backend", ["aot_eager", SLOW_INDUCTOR])
def test_fresh_model_trains_and_converts(backend, version):
    def scenario(compile):
        mapping = quantization.get_default_qat_qconfig_mapping("x86", version)
        model = prepare(Gated(), without_ties(mapping) if (backend, version) == ("inductor", 0) else mapping)
        run = compile(model)
        learning = train(model, run)
        model.apply(quantization.disable_observer)
        return learning, train(model, run), quantize_fx.convert_fx(model.eval())(batch())

    assert len(check(scenario, backend)) == 1


def test_frozen_statistics_stay_frozen():
    def scenario(compile):
        model = prepare(folded())
        run = compile(model)
        learning = train(model, run)
        model.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats)
        return learning, train(model, run)

    assert len(check(scenario)) == 2


def test_module_swapping_workflow():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.skip = folded(), nn.Conv2d(3, 4, 1)
            self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
            self.join = torch.ao.nn.quantized.FloatFunctional()

        def forward(self, x):
            x = self.enter(x)
            return self.leave(self.join.add_relu(self.body(x), self.skip(x)))

    def scenario(compile):
        model = quantization.fuse_modules_qat(Residual(), [["body.0", "body.1"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        return train(model, compile(model)), quantization.convert(model.eval())(batch())

    assert len(check(scenario)) == 1


def test_wrapped_model():
    def scenario(compile):
        model = quantization.QuantWrapper(nn.Conv2d(3, 4, 1))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        return train(model, compile(model))

    assert len(check(scenario)) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"observer": quantization.HistogramObserver, "bins": 16},
        {"observer": quantization.MinMaxObserver},
        {"observer": quantization.PerChannelMinMaxObserver, "ch_axis": 1, **PER_CHANNEL},
        {"observer": quantization.MovingAveragePerChannelMinMaxObserver, **PER_CHANNEL},
    ],
    ids=lambda settings: settings["observer"].__name__,
)
def test_unfused_quantiser_follows_its_switches_without_a_break(settings):
    def scenario(compile):
        quantiser, seen = quantization.FakeQuantize(**settings), []
        run = compile(quantiser)
        for observing, quantising in ((False, False), (True, False), (True, True), (False, True)):
            quantiser.enable_observer(observing)
            quantiser.enable_fake_quant(quantising)
            x = (torch.randn(3, 5) * (len(seen) + 1)).requires_grad_()
            y = run(x)
            seen.append((y.detach(), torch.autograd.grad(y.square().sum(), x)))
        return seen, dict(quantiser.state_dict())

    # Per-channel buffers stay empty, as in eager, until the observer is on.
    assert len(check(scenario)) == 1 + quantization.FakeQuantize(**settings).is_per_channel


def test_quantisers_that_differ_in_settings_do_not_share_a_graph():
    def scenario(compile):
        run = compile(lambda quantiser, x: quantiser(x) + quantiser(x * 2))
        settings = ({}, {"averaging_constant": 0.5}, {"qscheme": torch.per_tensor_symmetric}, {"reduce_range": True})
        return [run(quantization.FakeQuantize(**given), torch.rand(4)) for given in settings]

    check(scenario)


class CountingObserver(quantization.MovingAveragePerChannelMinMaxObserver):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_unknown_observer_breaks_the_graph_and_stays_right(backend):
    def scenario(compile):
        quantiser = quantization.FakeQuantize.with_args(observer=CountingObserver, **PER_CHANNEL)
        model = prepare(folded(), with_weight_quantiser(quantiser))
        return train(model, compile(model))

    with pytest.raises(torch._dynamo.exc.Unsupported, match="the observer CountingObserver cannot be traced"):
        check(scenario)
    torch._dynamo.reset()
    check(scenario, backend, fullgraph=False)


def test_checkpointed_quantiser_observes_again_in_backward_as_in_eager():
    def scenario(compile):
        model = prepare(folded())
        return train(model, compile(lambda x: checkpoint(lambda y: model(y), x, use_reentrant=False) * 2))

    check(scenario, fullgraph=False)


def test_embedding_with_float_zero_points():
    def scenario(compile):
        table = torch.ao.nn.qat.Embedding(5, 4, qconfig=quantization.default_embedding_qat_qconfig)
        run = compile(table)
        return train(table, lambda x: run(x.flatten()[:6].long().remainder(5)))

    assert len(check(scenario)) == 1


def test_model_whose_compilation_failed_trains_eagerly():
    def failing_backend(graph, inputs):
        raise NotImplementedError

    def scenario(compile):
        model, x = prepare(folded(), quantization.get_default_qat_qconfig_mapping("x86", 0)), batch()
        if isinstance(compile, Compiler):
            with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
                torch.compile(model, backend=failing_backend)(x)
        return train(model, model)

    check(scenario)


def test_buffer_that_is_read_before_it_grows_has_eagers_size():
    def scenario(compile):
        quantiser = quantization.get_default_qat_qconfig("x86").weight()
        run = compile(lambda x: (quantiser.scale * 2, quantiser(x)))
        return [run(torch.randn(3, 2)) for _ in range(2)]

    check(scenario, fullgraph=False)


def test_patch_is_off_without_the_one_that_its_gradients_need():
    with dynamo_subclass_fix.disabled("overwritten-inputs"):
        (entry,) = [entry for entry in dynamo_subclass_fix.status() if entry.name == "qat"]
    assert str(entry) == "qat: skipped (requires overwritten-inputs, which is off)"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch release has no TorchScript")
def test_torchscript_and_pickle_still_take_a_quantiser():
    quantiser, x = quantization.default_per_channel_weight_fake_quant(), torch.randn(3, 2)
    scripted = torch.jit.script(copy.deepcopy(quantiser))
    assert_same(Compiler()(quantiser)(x), scripted(x))
    torch.save(quantiser, saved := io.BytesIO())
    assert b"dynamo_subclass_fix" not in saved.getvalue()


@needs_torch(2, 4, "a fake CUDA tensor needs a driver")
def test_unfused_quantiser_on_a_gpu_is_kept_out_of_cuda_graphs():
    from torch.fx.experimental.proxy_tensor import make_fx

    from dynamo_subclass_fix.fixes.qat import unfused

    quantiser = quantization.FakeQuantize()
    recipe = unfused.recipe_of(quantiser)
    with torch._subclasses.FakeTensorMode():
        quantiser._apply(lambda buffer: torch.empty(buffer.shape, dtype=buffer.dtype, device="cuda"))
        trace = make_fx(lambda x: unfused.forward(quantiser, x, recipe.register(), ()))
        nodes = trace(torch.empty(3, device="cuda")).graph.nodes
    (call,) = [node for node in nodes if "fake_quantize" in str(node.target)]
    assert call.args[-1].meta["val"].device.type == "cpu"
    assert ("cudagraph_unsafe" in {tag.name for tag in call.target.tags}) == hasattr(torch.Tag, "cudagraph_unsafe")
