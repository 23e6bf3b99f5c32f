import importlib
import io
import weakref

import pytest
import torch

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, needs_torch

tqdm = pytest.importorskip("tqdm").tqdm

# These make the text independent of the clock.
STYLE = {"bar_format": "{desc} {n}/{total}{postfix}", "mininterval": 0, "miniters": 1}


@pytest.fixture(autouse=True)
def no_earlier_bars(monkeypatch):
    """A bar is drawn below those still open, and those of earlier tests may be collected at any moment."""
    monkeypatch.setattr(tqdm, "_instances", weakref.WeakSet())


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_loops_draw_eagers_text(same_output, module):
    library = importlib.import_module(module)

    def program(x):
        for outer in library.trange(1, 3, desc="outer", **STYLE):
            bar = library.tqdm([x, x * 2], "inner", leave=False, **STYLE)
            for item in bar:
                x = x + item * outer * len(bar)
                bar.set_postfix(total=x.sum().item(), outer=outer)
                bar.set_description(f"at {x.sum():.0f}")
            library.tqdm.write(f"done {outer}")
        return x

    assert len(same_output(program)) == 1


def test_enumerate_and_zip_advance_with_the_body(same_output):
    layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Tanh()])

    def program(x):
        for index, layer in enumerate(tqdm(layers, **STYLE), start=1):
            x = layer(x) * index
            print(index)
        for scale, row in zip((1, 2), tqdm(iterable=x, **STYLE)):
            print(row * scale)
        for index, step in tqdm(enumerate(range(2)), **STYLE):
            x = x + index * step
        return [x + step for step in tqdm(range(2), **STYLE)], list(tqdm([x], **STYLE))

    same_output(program)


def test_bars_are_zipped_together(same_output):
    def program(x):
        for left, right in zip(tqdm(range(2), "left", **STYLE), tqdm(range(3), "right", **STYLE)):
            x = x + left * right
        print("after the loop")
        return x

    same_output(program)


@needs_torch(2, 7, "a generator may emit nothing")
def test_bar_runs_over_a_generator_that_prints(same_output):
    def program(x):
        def rows():
            for step in range(2):
                print("making", step)
                yield x * step

        for row in tqdm(rows(), **STYLE):
            print(row)
        return x + 1

    same_output(program)


def test_bar_closes_when_eager_drops_it(same_output):
    def unclosed(x):
        bar = tqdm(total=3, **STYLE)
        bar.update()
        return x + 1

    def program(x):
        for step in tqdm(range(5), **STYLE):
            if step == 2:
                break
            x = x + step
        print("after the loop")
        x = unclosed(x)
        print("after the call")
        return x

    same_output(program)


def test_several_bars_close_in_eagers_order(same_output):
    def unclosed(x):
        first, second = tqdm(total=1, desc="first", **STYLE), tqdm(total=1, desc="second", **STYLE)
        first.update()
        second.update()
        return x + 1

    def left_early(x):
        for _ in tqdm(range(2), "outer", **STYLE):
            for _ in tqdm(range(2), "inner", **STYLE):
                return x + 1
        return x

    for last in (unclosed, left_early):

        def program(x, last=last):
            x = unclosed(x)
            print("between")
            x = left_early(x)
            print("between")
            return last(x)

        same_output(program)


def test_with_block(same_output):
    def count(x):
        with tqdm(total=4, **STYLE) as bar:
            for step in range(2):
                x = x + step
                bar.update(2)
        return x

    def program(x):
        with tqdm(range(2), **STYLE) as bar:
            for _ in bar:
                x = count(x)
                bar.write("written")
        print("closed")
        return x

    same_output(program)


def test_disabled_bar_draws_nothing(same_output):
    def program(x):
        for step in tqdm(range(3), disable=True):
            x = x + step
        print("only this")
        return x

    same_output(program)


def test_bars_from_outside_share_one_graph():
    def program(x, bar):
        x = x + 1
        if not bar.disable:
            bar.set_postfix(total=x.sum())
            bar.update(2)
        return x

    compile, texts = Compiler(), []
    for run in (program, *[compile(program)] * 2):
        with tqdm(total=4, file=(stream := io.StringIO()), **STYLE) as bar:
            run(run(torch.ones(2), bar), bar)
        texts.append(stream.getvalue())
    assert texts[1] == texts[2] == texts[0]
    assert len(compile.graphs) == 1


def _reads_after(x, bar):
    bar.update(1)
    return x + bar.n


def _reads_before(x, bar):
    before = bar.n
    bar.update(1)
    return x + 1, before


def _sets_before(x, bar):
    bar.total = 7
    bar.refresh()
    return x + 1


@pytest.mark.parametrize("program", [_reads_after, _reads_before, _sets_before])
def test_stale_attribute_of_a_bar_is_never_seen(program, switched_on):
    seen = []
    for run in (program, Compiler(fullgraph=False)(program)):
        with tqdm(total=4, file=(stream := io.StringIO()), **STYLE) as bar:
            seen.append((str([run(torch.ones(1), bar) for _ in range(2)]), stream.getvalue()))
    assert seen[1] == seen[0]
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="bar"):
        Compiler()(program)(torch.ones(1), tqdm(total=4, file=io.StringIO()))


def test_count_of_a_bar_made_inside_is_refused(refused):
    def program(x):
        with tqdm(total=2, **STYLE) as bar:
            bar.update()
            return x + bar.n

    refused(program, "`n` of a progress bar is not known")


def test_setting_an_attribute_of_a_bar_made_inside_is_refused(refused):
    def program(x):
        bar = tqdm(total=2, **STYLE)
        bar.total = 5
        bar.close()
        return x + 1

    refused(program, "an attribute is set on a progress bar" if RELEASE >= (2, 16) else "setattr")


def test_bar_that_is_returned_is_real(switched_on):
    def program(x):
        bar = tqdm(total=2, disable=True)
        return x + 1, bar

    with pytest.raises(torch._dynamo.exc.Unsupported, match="outlives its graph"):
        Compiler()(program)(torch.ones(1))
    torch._dynamo.reset()
    assert type(Compiler(fullgraph=False)(program)(torch.ones(1))[1]) is tqdm


def test_break_inside_a_loop_draws_each_step_once(refused):
    def program(x):
        with tqdm(range(3), **STYLE) as bar:
            for step in bar:
                x = x + step
                torch._dynamo.graph_break()
        return x

    refused(program, "graph_break")


def test_subclass_with_its_own_iteration_is_refused(refused):
    class Doubling(tqdm):
        def __iter__(self):
            return (2 * item for item in super().__iter__())

    def program(x):
        for step in Doubling(range(3), **STYLE):
            x = x + step
        return x

    refused(program, "Doubling overrides `__iter__`")
