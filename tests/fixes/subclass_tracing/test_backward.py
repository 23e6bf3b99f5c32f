"""Backward is traced with forward, but must see the state and the classes of its own time."""

import types

import pytest
import torch
from subclass_zoo import Bare, Weight

from harness import Compiler, assert_same

CHANGED = "dynamo_subclass_fix: .*between the forward and the backward pass"


def leaf():
    return torch.randn(3, requires_grad=True)


def scaling_by(read):
    """An autograd.Function whose backward multiplies by what `read` finds on the weight."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.w = w
            return x * w.data

        @staticmethod
        def backward(ctx, grad):
            return grad * read(ctx.w), None

    return Scale


class Tuned(Weight):
    shared = 2.0


def tuned():
    w = Tuned(torch.randn(3), False, scale=3.0)
    w.mask, w.recipe, w.unread = torch.ones(3), {"gain": 2.0, "name": "a"}, 0
    return w


READS = {
    "number": (lambda w: w.scale, lambda w: setattr(w, "scale", 8.0)),
    "tensor": (lambda w: w.mask, lambda w: setattr(w, "mask", torch.zeros(3))),
    "item": (lambda w: w.recipe["gain"], lambda w: w.recipe.update({"gain": 5.0})),
    "absent": (lambda w: getattr(w, "extra", 1.0), lambda w: setattr(w, "extra", 5.0)),
    "of the class": (lambda w: w.shared, lambda w: setattr(w, "shared", 5.0)),
}
every_read = pytest.mark.parametrize(("read", "change"), READS.values(), ids=READS)


@every_read
def test_attribute_that_stays_costs_no_graph(same_as_eager, read, change):
    function = scaling_by(read)

    def case(compile):
        x, w = leaf(), tuned()
        loss = compile(lambda x: function.apply(x, w).sum())(x)
        w.unread, w.recipe["name"], w.scale = 1, "b", float("3.0")
        loss.backward()
        return x.grad

    same_as_eager(case)


@every_read
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_attribute_changed_between_the_passes_is_refused(read, change, backend):
    function, x, w = scaling_by(read), leaf(), tuned()
    loss = Compiler(backend)(lambda x: function.apply(x, w).sum())(x)
    change(w)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()
    assert x.grad is None


@every_read
def test_attribute_changed_later_in_forward_reaches_backward(same_as_eager, read, change):
    function = scaling_by(read)

    def program(x, w):
        y = function.apply(x, w)
        change(w)
        return y.sum()

    def case(compile):
        x = leaf()
        compile(program)(x, tuned()).backward()
        return x.grad

    same_as_eager(case, graphs=None)


def test_attribute_changed_earlier_in_forward_is_one_graph(same_as_eager):
    function = scaling_by(lambda w: w.mask)

    def program(x, w):
        w.mask = (x > 0).float()
        return function.apply(x, w).sum()

    def case(compile):
        x = leaf()
        compile(program)(x, tuned()).backward()
        return x.grad

    same_as_eager(case)


def test_hook_never_uses_a_stale_attribute():
    def program(x, w):
        y = x * w
        y.register_hook(lambda grad: grad * w.scale)
        return y.sum()

    x, w = leaf(), tuned()
    loss = Compiler(fullgraph=False)(program)(x, w)
    w.scale = 8.0
    try:
        loss.backward()
    except RuntimeError as error:  # Only releases that trace the hook cannot give eager's result.
        assert "dynamo_subclass_fix: " in str(error)
    else:
        torch.testing.assert_close(x.grad, w.data * 8)


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.mul:
            with torch._C.DisableTorchFunctionSubclass():
                return (result * 0.5).as_subclass(cls)
        return result


class PassingOn(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def product(result_class):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return torch.mul(x, w).as_subclass(result_class)

        @staticmethod
        def backward(ctx, grad):
            return torch.mul(grad, ctx.saved_tensors[0]).as_subclass(torch.Tensor), None

    return Product


def trained(function, weight_class, loss_class):
    def case(compile):
        x, w = leaf(), torch.randn(3).as_subclass(weight_class)
        compile(lambda x: function.apply(x, w))(x).sum().as_subclass(loss_class).backward()
        return x.grad

    return case


@pytest.mark.parametrize("result_class", [torch.Tensor, Halving])
@pytest.mark.parametrize("loss_class", [torch.Tensor, Halving])
def test_override_fires_in_backward_exactly_when_it_does_in_eager(same_as_eager, result_class, loss_class):
    same_as_eager(trained(product(result_class), Halving, loss_class), graphs=None)


@pytest.mark.parametrize("result_class", [torch.Tensor, Halving])
def test_one_graph_expects_a_loss_of_the_results_class_and_refuses_another(same_as_eager, result_class):
    same_as_eager(trained(product(result_class), Halving, result_class))
    other = Halving if result_class is torch.Tensor else torch.Tensor
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: .*__torch_function__"):
        trained(product(result_class), Halving, other)(Compiler())


@pytest.mark.parametrize("weight_class", [Bare, PassingOn])
@pytest.mark.parametrize("loss_class", [torch.Tensor, Bare])
def test_override_that_only_passes_calls_on_costs_no_graph(weight_class, loss_class):
    case, compiler = trained(product(torch.Tensor), weight_class, loss_class), Compiler(fullgraph=False)
    grads = []
    for compile in (lambda program: program, compiler):
        torch.manual_seed(0)
        grads.append(case(compile))
    torch.testing.assert_close(*grads)
    assert (len(compiler.graphs), torch._dynamo.utils.counters["graph_break"]) == (1, {})


def test_gradient_keeps_the_class_that_backward_gives_it(same_as_eager):
    class Packed(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    class Pack(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            packed = (grad / 8).as_subclass(Packed)
            packed.scale = 8.0
            return packed

    def case(compile):
        x, seen = leaf(), []
        x.register_hook(lambda grad: seen.append((type(grad), grad.scale)))
        compile(lambda x: Pack.apply(x).sum())(x).backward()
        return seen, x.grad

    same_as_eager(case, graphs=None)


class Packed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def packed():
    gradient = torch.ones(3).as_subclass(Packed)
    gradient.scale = 8.0
    return gradient


@pytest.mark.parametrize("combine", [torch.mul, torch.add], ids=["computes", "passes on"])
def test_gradient_may_arrive_as_an_instance(same_as_eager, combine):
    def case(compile):
        x, w, seen = leaf(), Weight(torch.randn(3), False), []
        x.register_hook(seen.append)
        compile(lambda x: combine(x, w))(x).backward(packed())
        return seen, x.grad

    same_as_eager(case)


def test_gradient_with_a_class_is_refused_where_a_traced_backward_would_see_it():
    function, w = scaling_by(lambda w: w.scale), tuned()
    result = Compiler()(lambda x: function.apply(x, w))(leaf())
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: a gradient arrives as a Packed"):
        result.backward(packed())


def test_write_to_a_dictionary_that_a_backward_has_met_first_is_kept(same_result):
    function = scaling_by(lambda w: w.recipe["gain"])

    def program(x, w):
        y = function.apply(x, w)
        w.recipe["name"] = "b"
        return y

    same_result(program, leaf, tuned, graphs=None)


def test_instance_that_a_function_returns_refuses_a_gradient_whose_class_its_backward_would_see():
    class Packed(torch.Tensor):
        pass

    class Unpack(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x * 1).as_subclass(Packed)

        @staticmethod
        def backward(ctx, grad):
            return grad * 8 if isinstance(grad, Packed) else grad

    run = torch.compile(lambda x, packed: Unpack.apply(x), backend="aot_eager", fullgraph=True)
    gradient = torch.ones(2).as_subclass(Packed)
    result = run(torch.ones(2, requires_grad=True), gradient)
    with pytest.raises(RuntimeError, match="a gradient arrives as a Packed"):
        result.backward(gradient)


def test_backward_that_accumulates_into_grad_sees_it_cleared_after_forward(same_as_eager):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.x, ctx.w = x, w
            return x * w

        @staticmethod
        def backward(ctx, grad):
            if ctx.w.grad is None:
                return None, grad * ctx.x
            ctx.w.grad.add_(grad * ctx.x)
            return None, None

    def case(compile):
        w, seen = Weight(torch.randn(3)), []
        run = compile(lambda x: Fused.apply(x, w))
        for _ in range(3):
            loss = run(torch.randn(3)).sum()
            w.grad = None
            loss.backward()
            seen.append(None if w.grad is None else w.grad.clone())
        return seen

    same_as_eager(case, graphs=None)


LOSS_SCALE = 2.0
SETTINGS, OPTIONS, LAYER, HISTORY = {}, types.SimpleNamespace(), torch.nn.Dropout(), []
#: What a backward alone reads, and how that is changed.
LATE_CHANGES = {
    "the weight": (lambda w: w.sign(), lambda w: w.neg_()),
    "the weight's data": (lambda w: w.sign(), lambda w: w.data.neg_()),
    "a tensor on the weight": (lambda w: w.mask * 2, lambda w: w.mask.mul_(3)),
    "the data of a tensor on the weight": (lambda w: w.mask > 0.5, lambda w: w.mask.data.neg_()),
    "a dictionary's method": (lambda w: SETTINGS.get("scale"), lambda w: SETTINGS.update(scale=torch.tensor(5.0))),
    "an object on the way": (lambda w: OPTIONS.inner.scale, lambda w: setattr(OPTIONS, "inner", inner(5.0))),
    "an entry that is added": (lambda w: SETTINGS.get("gain", 2), lambda w: SETTINGS.update(gain=5)),
    "a key that is added": (lambda w: 5 if "gain" in SETTINGS else 2, lambda w: SETTINGS.update(gain=5)),
    "an attribute that is added": (lambda w: getattr(OPTIONS, "gain", 2), lambda w: setattr(OPTIONS, "gain", 5)),
    "a tuple": (lambda w: max(*OPTIONS.pair), lambda w: setattr(OPTIONS, "pair", (1, 5))),
    "a function": (lambda w: OPTIONS.curve(w.mask), lambda w: setattr(OPTIONS, "curve", torch.cos)),
    "the last item": (lambda w: HISTORY[-1], lambda w: HISTORY.append(5)),
    "a length": (lambda w: len(HISTORY), lambda w: HISTORY.append(5)),
    "a string": (lambda w: 2 if OPTIONS.mode == "mean" else 3, lambda w: setattr(OPTIONS, "mode", "sum")),
    "a number on a module": (lambda w: LAYER.p, lambda w: setattr(LAYER, "p", 0.1)),
    "a tensor in a dictionary": (lambda w: SETTINGS["scale"], lambda w: SETTINGS.update(scale=torch.tensor(5.0))),
    "a number on an object": (lambda w: OPTIONS.scale, lambda w: setattr(OPTIONS, "scale", 5.0)),
    "a global": (lambda w: LOSS_SCALE, lambda w: globals().update(LOSS_SCALE=5.0)),
}


def inner(scale):
    return types.SimpleNamespace(scale=scale)


def gradient_after(change, function, compile):
    SETTINGS.clear()
    vars(OPTIONS).clear()
    OPTIONS.inner, OPTIONS.pair, OPTIONS.curve, HISTORY[:] = inner(2.0), (1, 2), torch.sin, [2]
    globals().update(LOSS_SCALE=2.0)
    SETTINGS["scale"], OPTIONS.scale, OPTIONS.mode, LAYER.p = torch.tensor(2.0), 2.0, "mean", 0.5
    torch.manual_seed(0)
    x, w = leaf(), tuned()
    loss = compile(lambda x, w: function.apply(x, w))(x, w).sum()
    change(w)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("forward_reads_too", [False, True])
@pytest.mark.parametrize(("read", "change"), LATE_CHANGES.values(), ids=LATE_CHANGES)
def test_change_to_what_a_backward_reads_is_seen_or_refused(read, change, forward_reads_too):
    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.w = w
            return x * (read(w) if forward_reads_too else 2)

        @staticmethod
        def backward(ctx, grad):
            return grad * read(ctx.w), None

    assert_same(gradient_after(id, Late, Compiler()), gradient_after(id, Late, lambda program: program))
    try:
        outcome = gradient_after(change, Late, Compiler())
    except RuntimeError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith("dynamo_subclass_fix: ")
    else:
        assert_same(outcome, gradient_after(change, Late, lambda program: program))


def test_equal_settings_and_other_entries_are_no_change(same_as_eager):
    def scale_in(settings):
        return settings["scale"]

    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return grad * OPTIONS.inner.scale * scale_in(SETTINGS), None

    def change(_):
        OPTIONS.inner, OPTIONS.step, SETTINGS["step"] = inner(2.0), 1, 1

    same_as_eager(lambda compile: gradient_after(change, Late, compile))


@pytest.mark.parametrize("writer", ["forward", "backward"])
def test_state_that_the_calls_share_is_as_each_backward_finds_it(same_as_eager, writer):
    class Masking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            if writer == "backward":
                ctx.layer.mask.add_(grad)
            return grad * ctx.layer.mask, None

    def program(layer, x, w):
        if writer == "forward":
            layer.mask = (x > 0).float()
        return Masking.apply(x * w, layer)

    def case(compile):
        torch.manual_seed(0)
        layer, x, w, run = torch.nn.Module(), leaf(), tuned(), compile(program)
        layer.mask = torch.ones_like(x)
        (run(layer, x, w) + run(layer, -x, w)).sum().backward()
        return x.grad, layer.mask

    same_as_eager(case, graphs=None)


def test_result_that_a_function_saves_comes_back_without_its_attributes(same_as_eager):
    class Noting(torch.nn.Parameter):
        pass

    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.exp().as_subclass(Noting)
            result.gain = 3
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, grad):
            (result,) = ctx.saved_tensors
            return grad * result * getattr(result, "gain", 1)

    def case(compile):
        x = leaf()
        compile(lambda x: Exponential.apply(x) * 2)(x).sum().backward()
        return x.grad

    same_as_eager(case)


def test_setting_that_the_forward_has_put_on_its_context_is_free_to_change(same_as_eager):
    class Early(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.scale, ctx.tensor = OPTIONS.scale, SETTINGS["scale"]
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale * ctx.tensor, None

    def change(_):
        SETTINGS["scale"], OPTIONS.scale = torch.tensor(5.0), 5.0

    same_as_eager(lambda compile: gradient_after(change, Early, compile))


def masking_by(read):
    class Masking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * read(ctx.layer), None

    return Masking


SHARED_STATE = {
    "attribute": (lambda layer: layer.mask, lambda layer, mask: setattr(layer, "mask", mask)),
    "item": (lambda layer: layer.masks["last"], lambda layer, mask: layer.masks.update({"last": mask})),
}
every_shared_state = pytest.mark.parametrize(("read", "write"), SHARED_STATE.values(), ids=SHARED_STATE)


def layer_with_masks():
    layer = torch.nn.Module()
    layer.mask, layer.masks = torch.ones(3), {"last": torch.ones(3)}
    return layer


@every_shared_state
def test_whole_graph_refuses_state_that_a_later_call_has_replaced(read, write):
    function, layer, x, w = masking_by(read), layer_with_masks(), leaf(), tuned()

    @Compiler()
    def run(layer, x):
        write(layer, (x > 0).float())
        return function.apply(x * w, layer).sum()

    run(layer, x).backward()
    torch.testing.assert_close(x.grad, (x > 0) * w.data)
    loss = run(layer, x) + run(layer, -x)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


@every_shared_state
def test_whole_graph_refuses_state_that_it_replaces_after_the_backward_has_read_it(read, write):
    function, w = masking_by(read), tuned()

    def program(layer, x):
        y = function.apply(x * w, layer)
        write(layer, (x > 0).float())
        return y.sum()

    with pytest.raises(torch._dynamo.exc.Unsupported, match="backward-reads-change|a backward looks up"):
        Compiler()(program)(layer_with_masks(), leaf())


def setting_a_cell(w):
    scale = torch.ones(3)

    def write(value):
        nonlocal scale
        scale = value

    return (lambda _: scale), write


def setting_a_buffer(w):
    layer = torch.nn.Module()
    layer.register_buffer("scale", torch.ones(3))
    return (lambda _: layer.scale), lambda value: setattr(layer, "scale", value)


def setting_an_item(w):
    w.recipe["gain"] = torch.ones(3)
    return (lambda w: w.recipe["gain"]), lambda value: w.recipe.update({"gain": value})


def writing_in_place(w):
    return (lambda w: w.mask), lambda value: w.mask.copy_(value)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("state", [setting_a_cell, setting_a_buffer, setting_an_item, writing_in_place])
def test_two_calls_before_one_backward_never_use_a_stale_scale(state, fullgraph):
    def gradient(compile):
        torch.manual_seed(0)
        x, w = leaf(), tuned()
        read, write = state(w)
        function = scaling_by(read)

        @compile
        def run(x):
            write(x.detach().abs())
            return function.apply(x, w).sum()

        (run(x) + run(x * 2)).backward()
        return x.grad

    want = gradient(lambda function: function)
    if fullgraph:
        with pytest.raises(RuntimeError, match="dynamo_subclass_fix: |backward-reads-change"):
            gradient(Compiler())
    else:
        assert_same(gradient(Compiler(fullgraph=False)), want)


def test_variable_that_is_set_after_the_function_reaches_its_backward(same_as_eager):
    def case(compile):
        x, w = leaf(), tuned()
        read, write = setting_a_cell(w)
        function = scaling_by(read)

        def program(x):
            y = function.apply(x, w)
            write(x.detach().abs())
            return y.sum()

        compile(program)(x).backward()
        return x.grad

    same_as_eager(case, graphs=None)
