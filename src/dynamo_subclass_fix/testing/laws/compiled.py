"""Laws on `torch.compile`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.protocol.metadata import own_attributes
from dynamo_subclass_fix.testing.controls import with_control
from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.observing import Picture, data_of, difference, is_wrapper, only_data, picture
from dynamo_subclass_fix.testing.programs import EVERY_READ, WRITE, Program, Raised, attempt
from dynamo_subclass_fix.testing.subject import Case
from dynamo_subclass_fix.torch_api.tensors import is_flattenable

Make = Callable[[], Any]
_FIRST_STEPS = EVERY_READ._replace(steps=EVERY_READ.steps[:2])


class _Compiled:
    """A program compiled as one graph, which counts how often."""

    def __init__(self, case: Case, define: Callable[[], Callable[..., object]], dynamic: bool = False) -> None:
        self._define, self.graphs = define, 0

        def backend(graph: torch.fx.GraphModule, inputs: object) -> object:
            self.graphs += 1
            return torch._dynamo.lookup_backend(case.subject.backend)(graph, inputs)

        self._compiled = torch.compile(define(), backend=backend, fullgraph=True, dynamic=dynamic)

    def __call__(self, *args: Tensor) -> object:
        result = self._compiled(*args)
        if not self.graphs:
            raise NotApplicable("nothing was compiled; is the compiler switched off?")
        return result

    def compare(self, make: Make, operands: Sequence[Tensor], when: str = "", data_only: bool = False) -> None:
        want = _forward(self._define(), make(), operands)
        got = _forward(self, make(), operands)
        got, want = (only_data(got), only_data(want)) if data_only else (got, want)
        if seen := difference(got, want, exact=False):
            raise Broken(f"compiled{when}, {seen}")


def _forward(function: Callable[..., object], x: Tensor, operands: Sequence[Tensor]) -> Picture:
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        result = function(x, *operands)
    return {**picture(result, "result"), **only_data(picture(x))}


def _fitted(program: Program, case: Case) -> tuple[Program, list[Tensor]]:
    x = case.make()
    with torch.no_grad():
        program, operands = program.fit(x)
    if not program.steps:
        raise NotApplicable("it supports none of the operators tried")
    return program, operands


@law(
    "Compiled, a program is one graph and gives eager's results and writes.",
    cure="Make operators depend only on the inner tensors and the flatten context. Under the compiler tensors have "
    "no data: no `.item()`, `data_ptr()`, NumPy, or branching on values. A write to an input ends in `copy_` "
    "between two instances, which must copy inner tensor to inner tensor.",
    plain_cure="Under the compiler tensors have no data, so an override must not use `.item()`, `data_ptr()` or NumPy, "
    "nor branch on values.",
    examples=6,
    programs=[EVERY_READ, Program((WRITE,))],
    compiles=True,
)
@with_control
def compiled_forward(case: Case, program: Program) -> None:
    program, operands = _fitted(program, case)
    _Compiled(case, program.function).compare(case.make, operands)


def _gradients(loss: Callable[..., object], x: Tensor, operands: Sequence[Tensor], trainable: bool) -> Picture:
    torch.default_generator.manual_seed(0)
    x = x if x.is_leaf else x.detach()
    inputs = [x.requires_grad_(trainable), *(operand.clone().requires_grad_() for operand in operands)]
    losses = [value for value in tree_leaves(loss(*inputs)) if value.requires_grad]
    if not losses:
        raise NotApplicable("no gradient flows through its operators")
    torch.autograd.backward(losses)
    gradients = picture(inputs[0].grad, "x.grad")
    return {**gradients, **picture([operand.grad for operand in inputs[1:]], "the plain operands' gradients")}


@law(
    "Compiled, a program gives eager's gradients, for the tensor itself if it can be trained and for plain operands.",
    cure="Check the operators that the backward pass uses (`t`, `mm`, `sum`, `expand`, `detach`) as for the forward "
    "pass. If torch guessed the gradient's class wrongly, define `__coerce_same_metadata_as_tangent__`.",
    plain_cure="Check what `__torch_function__` and your `autograd.Function`s do to a tensor that requires grad.",
    examples=4,
    programs=[EVERY_READ],
    compiles=True,
)
@with_control
def compiled_backward(case: Case, program: Program) -> None:
    def eager(program: Program, trainable: bool) -> Picture | Raised:
        program, operands = _fitted(program, case)
        return attempt(_gradients, program.loss_function(), case.make(), operands, trainable)

    program, checked = _fitted(program, case)[0], False
    for trainable in (True, False):
        usable = program
        if program.side_by_side:
            steps = [step for step in program.steps if not isinstance(eager(Program((step,)), trainable), Raised)]
            usable = program._replace(steps=tuple(steps))
        want = eager(usable, trainable) if usable.steps else None
        if isinstance(want, dict):
            loss = _Compiled(case, usable.loss_function)
            got = _gradients(loss, case.make(), _fitted(usable, case)[1], trainable)
            if seen := difference(got, want, exact=False):
                raise Broken(f"compiled with x.requires_grad = {trainable}, {seen}")
            checked = True
    if not checked:
        raise NotApplicable("no backward pass works eagerly")


def _variations(x: Tensor) -> Iterator[tuple[str, object]]:
    """Other values for the attributes that a user chooses: for a wrapper, those that its constructor takes."""
    chosen = {
        name.strip("_")
        for constructor in (type(x), type(x).__new__, type(x).__init__)
        for name in getattr(attempt(inspect.signature, constructor), "parameters", ())
    }
    # A length may well be recomputed from the tensors.
    lengths = {length for tensor in (x, *data_of(x).values()) for length in (*tensor.shape, tensor.numel())}
    for name, value in own_attributes(x).items():
        if is_wrapper(x) and name.strip("_") not in chosen:
            continue
        if isinstance(value, bool):
            yield name, not value
        elif type(value) is float or (type(value) is int and (value not in lengths or value == 1)):
            yield name, value * 2 or type(value)(1)
        elif type(value) is str:
            yield name, value + "'"


def _with_attribute(case: Case, name: str, value: object) -> Tensor:
    x = case.make()
    setattr(x, name, value)
    return x


@law(
    "When an attribute that affects results changes, compiled code notices.",
    cure="Return the attribute in the context of `__tensor_flatten__`, and compare it in `__metadata_guard__` or "
    "`__eq__` if you define them. Dynamo guards nothing else of a wrapper.",
    plain_cure="Read the attribute in code that is traced, not in a custom operator or a cache.",
    examples=2,
    compiles=True,
)
def metadata_guarded(case: Case) -> None:
    x: Any = case.make()
    if is_flattenable(x):
        for name, varied, program, _, _ in _telling_variations(case):
            before, now = (instance.__tensor_flatten__()[1] for instance in (x, varied()))
            if x.__metadata_guard__(before, now) if hasattr(x, "__metadata_guard__") else now == before:
                step = program.steps[0]
                raise Broken(f"x.{name} changes `{step}`, but the guard on the flatten context does not see it")
    _recompiles_for_new_metadata(case)


@with_control
def _recompiles_for_new_metadata(case: Case) -> None:
    variations = list(_telling_variations(case))
    if not variations:
        raise NotApplicable("it has no number, flag or string that can be varied and affects results")
    for name, varied, program, operands, data_only in variations:
        compiled = _Compiled(case, program.function)
        compiled.compare(case.make, operands, data_only=data_only)
        compiled.compare(varied, operands, f" as `{program.steps[0]}` and rerun with another x.{name}", data_only)


def _telling_variations(case: Case) -> Iterator[tuple[str, Make, Program, list[Tensor], bool]]:
    """Attributes whose change some operator shows: in its values if possible, or else in its result's attributes."""
    x = case.make()
    for name, value in _variations(x):
        varied = functools.partial(_with_attribute, case, name, value)
        # A class with a guard of its own may declare an attribute irrelevant, and is then held to its values only.
        for data_only in (True,) if hasattr(x, "__metadata_guard__") else (True, False):
            telling = _step_that_tells_apart(case.make, varied, data_only)
            if telling is not None:
                yield name, varied, *telling, data_only
                break


def _step_that_tells_apart(first: Make, second: Make, data_only: bool) -> tuple[Program, list[Tensor]] | None:
    if isinstance(attempt(lambda: second().detach()), Raised):
        return None
    for step in EVERY_READ.steps:
        program, operands = Program((step,)).fit(first())
        pictures = [attempt(_forward, program.function(), make(), operands) for make in (first, second)]
        if isinstance(pictures[1], Raised) and program.steps:
            return None  # The new value is not valid.
        if program.steps and difference(*(map(only_data, pictures) if data_only else pictures), exact=False):
            return program, operands
    return None


@law(
    "Instances that differ only in their values share one compiled graph.",
    cure="Keep whatever depends on the values, such as a scale, in a tensor, and keep ids, counters and objects "
    "without `__eq__` out of the metadata.",
    plain_cure="Keep whatever depends on the values, such as a scale, in a tensor.",
    examples=2,
    programs=[_FIRST_STEPS],
    compiles=True,
)
@with_control
def no_needless_recompilation(case: Case, program: Program) -> None:
    program, operands = _fitted(program, case)
    compiled = _Compiled(case, program.function)
    for call, values in enumerate((case, case.another(), case.another().another())):
        compiled.compare(values.make, operands, " and rerun on other values" * bool(call))
        if compiled.graphs > 1:
            seen = difference(*(_without_data(each.make()) for each in (values, case)))
            raise Broken("a second instance was compiled anew" + (f": {seen}" if seen else ""))


def _without_data(x: Tensor) -> Picture:
    return {where: part for where, part in picture(x).items() if not isinstance(part, Tensor)}


@law(
    "With `dynamic=True`, compiled code is right at each size and does not compile anew for every one.",
    cure="Take sizes from the inner tensors or from `outer_size` in `__tensor_unflatten__`. "
    "A size in the metadata, or passed through `int()`, fixes the graph to that size.",
    plain_cure="Take sizes from the tensor. A size in an attribute, or passed through `int()`, fixes the graph to it.",
    examples=2,
    programs=[_FIRST_STEPS],
    compiles=True,
)
@with_control
def dynamic_shapes(case: Case, program: Program) -> None:
    program, _ = _fitted(program, case)
    compiled, shapes = _Compiled(case, program.function, dynamic=True), []
    for resized in case.resized():
        fitted = attempt(_fitted, program, resized)
        if not isinstance(fitted, Raised) and fitted[0] == program:
            compiled.compare(resized.make, fitted[1], f" at shape {resized.sample.shape}")
            shapes.append(resized.sample.shape)
    if not shapes:
        raise NotApplicable("the factory takes no other shape")
    # Lengths that happen to be equal can cost a graph or two, but not four.
    if compiled.graphs >= 4 and len({shape[1:] for shape in shapes}) == 1:
        raise Broken(f"each of the shapes {', '.join(map(str, shapes))} needed a graph of its own")
