import collections
import enum
import functools
import io
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler


class Phase(enum.Enum):
    TRAIN = 1


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]
)
def test_values_are_shown_as_they_were_at_the_call(same_output, backend):
    def program(x):
        print("first", x)
        y, seen = x + 1, [1]
        print(x, f"{y} {y.sum():.1f}", seen, {"y": y}, (y.shape, y.dtype, Phase.TRAIN, None))
        seen.append(2)
        x.add_(5)
        print(x, y.mul_(10), seen, sep="|", end="!", file=sys.stderr, flush=True)
        return y

    assert len(same_output(program, backend=backend)) == 1


def test_called_functions_partials_and_comprehensions_print_in_order(same_output):
    shout = functools.partial(print, "!", end="\n\n")

    def inner(x, step):
        shout("step", step)
        return x + step

    same_output(lambda x: torch.stack([inner(x, step) for step in range(3)]))


def test_tensors_show_their_history(same_output):
    layer = torch.nn.Linear(3, 1)

    def program(leaf, derived):
        y = leaf * derived
        print(leaf, derived, y, y.sum(), y.detach(), layer.bias, derived.contiguous())
        return y

    def calls():
        leaf = torch.ones(3, requires_grad=True)
        return [(leaf, leaf.exp()), (leaf, leaf.sin())]

    assert len(same_output(program, calls)) == 1


def test_operators_named_results_are_shown(same_output):
    def program(x):
        print(x.max(0), (x + 1).topk(2))
        return x.add_(1)

    same_output(program)


def test_printing_adds_nothing_to_backward():
    def program(x):
        y = x.sin()
        print(y.log())  # Its gradient would be infinite.
        return y.sum()

    x = torch.zeros(2, requires_grad=True)
    Compiler()(program)(x).backward()
    assert x.grad.tolist() == [1, 1]


def test_numbers_that_are_only_shown_need_no_new_graph(same_output):
    def program(x, step, rate, name):
        y = x * 2
        print(f"{name!r} step {step:03d} rate {rate:.2f}", step, rate)
        return y

    calls = [(torch.ones(2), step, 0.5**step, f"run{step}") for step in range(4)]
    assert len(same_output(program, lambda: calls)) == 1


def test_dynamic_sizes_are_shown_by_value(same_output):
    def program(x):
        print(f"{x.shape[0]:3d} rows of {x.shape}", x.size(0) * 2, x.shape)
        return x * 2

    assert len(same_output(program, lambda: [(torch.ones(size),) for size in (3, 4, 5)], dynamic=True)) == 1


def test_fraction_of_a_dynamic_size_keeps_every_digit(same_output):
    def program(x):
        print(x.shape[0] / 3, f"{x.shape[0] / 7}")
        return x * 2

    assert len(same_output(program, lambda: [(torch.ones(size),) for size in (4, 5)], dynamic=True)) == 1


def test_dynamic_size_formatted_beforehand_is_right_or_refused(same_output):
    def program(x):
        message = f"{x.shape[0]} rows"
        print(message)
        return x * 2

    if RELEASE < (2, 5):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="Write the f-string in the call"):
            Compiler()(program, dynamic=True)(torch.ones(3))
    else:
        same_output(program, lambda: [(torch.ones(size),) for size in (3, 4)], dynamic=True)


def test_tensors_are_converted_inside_the_call(same_output):
    def program(x):
        loss = x.sum() / 8
        print(f"loss {loss.item():.3f} {x!r}", loss.item(), str(loss), x.long().tolist(), float(loss))
        return x.add_(1)

    assert len(same_output(program)) == 1


def test_text_is_put_together_inside_the_call(same_output):
    pair = collections.namedtuple("pair", "value step")

    def program(x, step):
        loss = x.sum() / 8
        print("%s at %03d" % (loss, step), "loss " + str(loss) + "!", pair(loss, step))  # noqa: UP031
        print("{:.1f}%".format(100 * loss.item()), round(loss.item() / 3, 2), end="")  # noqa: UP032
        sys.stdout.write("\n")
        sys.stdout.flush()
        return x.add_(1)

    assert len(same_output(program, lambda: [(torch.ones(2), step) for step in range(3)])) == 1


def test_texts_are_joined_inside_the_call(same_output):
    def program(x):
        metrics = {"sum": x.sum(), "mean": x.mean()}
        print(", ".join(f"{name}={value:.2f}" for name, value in metrics.items()), "/".join(metrics).upper())
        return x.add_(1)

    same_output(program)


def test_conversion_survives_a_break_before_its_call(same_output, switched_on):
    def program(x):
        y = x * 2
        print(y.sum().item(), torch._dynamo.graph_break(), y.sum().item() + 1)
        return y

    same_output(program, fullgraph=False)


def test_stream_is_the_one_given_on_each_call():
    def program(x, stream):
        print(x + 1, file=stream)
        return x * 2

    run, streams = Compiler()(program), [io.StringIO(), io.StringIO()]
    for index, stream in enumerate(streams):
        run(torch.tensor(index), stream)
    assert [stream.getvalue() for stream in streams] == ["tensor(1)\n", "tensor(2)\n"]


def test_object_that_may_change_is_refused(refused):
    class Counter:
        count = 0

        def __repr__(self):
            return f"Counter({self.count})"

    def program(x, counter):
        counter.count += 1
        print(counter)
        counter.count += 1
        return x + 1

    refused(program, "an argument of type Counter may change", lambda: [(torch.ones(2), Counter())])


def test_text_formatted_before_a_mutation_is_refused():
    def program(x):
        y = x + 1
        message = f"was {y}"
        y.mul_(2)
        print(message)
        return y

    with pytest.raises(torch._dynamo.exc.Unsupported, match="changed after formatting"):
        Compiler()(program)(torch.ones(2))


def test_redirection_inside_the_program_is_obeyed(switched_on, capsys):
    def program(x, stream):
        before, sys.stdout = sys.stdout, stream
        print("redirected")
        sys.stdout = before
        return x + 1

    Compiler(fullgraph=False)(program)(torch.ones(1), stream := io.StringIO())
    assert (stream.getvalue(), capsys.readouterr().out) == ("redirected\n", "")


def test_checkpointed_region_is_refused(refused):
    def region(x):
        print("inside")
        return x.sin()

    refused(lambda x: checkpoint(region, x, use_reentrant=False), "runs it again in the backward pass")


def test_branch_is_refused():
    def taken(x):
        print("taken")
        return x + 1

    with pytest.raises(Exception, match=r"cond"):
        Compiler()(lambda x: torch.cond(x.sum() > 0, taken, torch.sin, (x,)))(torch.ones(2))


def test_generator_prints_between_its_consumers_prints_or_is_refused(same_output):
    def produce(x):
        for step in range(2):
            print("made", step)
            yield x + step

    def program(x):
        for item in produce(x):
            print("used", item)
        return item

    if RELEASE < (2, 7):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="inside a generator"):
            Compiler()(program)(torch.ones(2))
    else:
        same_output(program)


def test_returned_generator_prints_when_it_is_consumed(switched_on, transcript):
    def produce(x):
        print("made")
        yield x

    with transcript() as stream:
        _, items = Compiler(fullgraph=False)(lambda x: (x + 1, produce(x)))(torch.ones(2))
        assert not stream.getvalue()
        next(items)
        assert stream.getvalue() == "made\n"


def test_identity_of_a_converted_value_is_eagers(same_output, switched_on):
    def program(x):
        y = x + 1
        print("before", y)
        print((y.sum() > 0).item() is True)
        return y

    same_output(program, fullgraph=False)


def test_cached_function_prints_once(same_output):
    @functools.cache
    def say_once(message):
        print(message)

    def program(x):
        y = x + 1
        for message in ("a", "b", "a"):
            say_once(message)
        return y

    same_output(program, before_each=say_once.cache_clear)


def test_cached_function_with_a_result_is_refused():
    @functools.cache
    def scale():
        print("choosing")
        return 2

    with pytest.raises(torch._dynamo.exc.Unsupported, match="it is cached"):
        Compiler()(lambda x: x * scale())(torch.ones(2))


def _between_operations(x):
    y = x + 1
    print(y)
    return y * 2


def test_with_breaks_allowed_the_graphs_are_stock(same_output):
    ours = [graph.code for graph in same_output(_between_operations, fullgraph=False)]
    with dynamo_subclass_fix.disabled():
        assert [graph.code for graph in same_output(_between_operations, fullgraph=False)] == ours
    assert len(ours) == 2


def test_switch_defers_where_breaks_are_allowed(same_output, switched_on):
    assert len(same_output(_between_operations, fullgraph=False)) == 1


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "nested_graph_breaks"), reason="no such setting")
def test_output_survives_a_break_that_is_resumed_in_a_called_function(same_output, switched_on):
    def inner(x):
        print("inner", x + 1)
        torch._dynamo.graph_break()
        print("resumed", x + 2)
        return x * 2

    def program(x):
        print("outer", x + 1)
        return inner(x + 3) + 1

    with torch._dynamo.config.patch(nested_graph_breaks=True):
        same_output(program, fullgraph=False)


def test_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT", "yes")
    with pytest.raises(Exception, match="DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT='yes': the valid values are 0 and 1"):
        Compiler(fullgraph=False)(_between_operations)(torch.ones(2))


def test_export_is_left_alone():
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        torch._dynamo.export(_between_operations)(torch.ones(2))
    assert "be deferred" not in str(raised.value)


def test_numpy_array_is_shown_as_it_was(same_output):
    numpy = pytest.importorskip("numpy")

    def program(array):
        print(array)
        doubled = array * 2
        print(doubled)
        doubled += 1
        return torch.from_numpy(doubled)

    same_output(program, lambda: [(numpy.arange(3.0),)])
