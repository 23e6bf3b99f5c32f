"""The node of Dynamo's graph. It runs on fake tensors, once for Dynamo and again for AOTAutograd."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.opaque_ops.containers import tensors_among
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, declaration_of, is_differentiable
from dynamo_subclass_fix.opaque_ops.gradients import always_none
from dynamo_subclass_fix.opaque_ops.operator import Operands, call_operator
from dynamo_subclass_fix.opaque_ops.skeleton import Builder, Node, Pieces
from dynamo_subclass_fix.torch_api.frames import is_trial_run
from dynamo_subclass_fix.torch_api.tensors import is_autograd_recording, storages_of

#: Set while a program is exported, which must not hold an operator of ours.
IS_EXPORTING = ContextVar("is exporting", default=False)
#: Opaque functions of our own that use torch's operators alone, and so can be exported as those.
EXPORTABLE: set[object] = set()


class _Forward(NamedTuple):
    declaration: Declaration
    #: Each argument's position or keyword, and its skeleton.
    arguments: tuple[tuple[int | str, Node], ...]
    result: Node
    #: The indices of the result's tensors that `like` took from a mutated argument.
    returned_arguments: tuple[int, ...]

    def __call__(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
        declaration = self.declaration
        builder = Builder(declaration, tensors, integers)
        args, kwargs = self.build_arguments(builder)
        result = declaration.function(*args, **kwargs)
        if result is not None and declaration.like is None:
            raise declaration.missing_like()
        builder.check_unchanged()
        found: list[Tensor] = []
        builder.match(self.result, result, found)
        for index in self.returned_arguments:
            if not any(storages_of(found[index]) & storages_of(tensor) for tensor in tensors):
                raise declaration.disagrees_with_like("a new tensor", "a mutated argument")
        return [tensor for index, tensor in enumerate(found) if index not in self.returned_arguments]

    def build_arguments(self, builder: Builder) -> tuple[list[object], dict[str, object]]:
        built = {place: builder.build(node, self.declaration.parameter_at(place)) for place, node in self.arguments}
        args = [value for place, value in built.items() if isinstance(place, int)]
        return args, {place: value for place, value in built.items() if isinstance(place, str)}


class _Backward(NamedTuple):
    """`backward` is opaque too, so it may use raw pointers. It takes the inputs, the outputs and their gradients."""

    forward: _Forward
    input_count: int
    #: For each tensor argument its index among the inputs; and the inputs whose gradient is wanted.
    argument_indices: tuple[int, ...]
    wanted: tuple[int, ...]
    #: The outputs that are results, rather than attributes of results.
    result_indices: tuple[int, ...]

    def __call__(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
        declaration = self.forward.declaration
        assert declaration.backward is not None
        inputs, rest = tensors[: self.input_count], tensors[self.input_count :]
        outputs, grads = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        args, kwargs = self.forward.build_arguments(Builder(declaration, inputs, integers))
        results = tensors_among(Builder(declaration, outputs, integers).build(self.forward.result, "result"))
        returned = declaration.backward(tuple(grads[i] for i in self.result_indices), tuple(results), *args, **kwargs)
        gradients = declaration.gradients_from(returned, len(self.argument_indices))
        totals: dict[int, Tensor] = {}
        for index, gradient in zip(self.argument_indices, gradients):
            if gradient is not None and index in self.wanted:
                gradient = self._reduce(gradient, inputs[index])
                totals[index] = totals[index] + gradient if index in totals else gradient
        if missing := [
            position
            for position, index in enumerate(self.argument_indices)
            if index in self.wanted and index not in totals
        ]:
            problem = f"`backward` returned None for tensor argument {missing[0]}, where the graph needs a gradient."
            remedy = "Write None at that place of every `return`, or return zeros."
            raise RuntimeError(declaration.says(f"{problem} {remedy}"))
        return [totals[index] for index in self.wanted]

    def _reduce(self, gradient: Tensor, argument: Tensor) -> Tensor:
        """Undo broadcasting and promotion, as autograd does."""
        sizes = zip(reversed(argument.shape), reversed(gradient.shape))
        if gradient.dim() < argument.dim() or any(size not in (1, given) for size, given in sizes):
            problem = f"`backward` returned shape {list(gradient.shape)} for an argument of {list(argument.shape)}."
            raise RuntimeError(self.forward.declaration.says(f"{problem} Return gradients in argument order."))
        with torch._C.DisableTorchFunctionSubclass():
            return gradient.sum_to_size(argument.shape).to(argument.dtype)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        body, operands, templates = call
        ctx.body, ctx.operands = body, operands._replace(tensors=(), world=None, ticket=None)
        outputs = call_operator(body.forward.declaration, body.forward, operands._replace(tensors=tensors), templates)
        if not is_trial_run():  # Older releases would show the fake tensors to the user's saved-tensor hooks.
            kept = [tensor.clone() if index in operands.written else tensor for index, tensor in enumerate(tensors)]
            ctx.save_for_backward(*kept, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        body, saved = ctx.body, ctx.saved_tensors
        labels = (*ctx.operands.labels, *["outputs"] * len(grads), *["grads"] * len(grads))
        operands = Operands((*saved, *grads), labels, frozenset(), ctx.operands.integers)
        templates = [_empty_gradient(saved[index]) for index in body.wanted]
        found = call_operator(body.forward.declaration, body, operands, templates, is_backward=True)
        by_index = dict(zip(body.wanted, found))
        return (None, *(by_index.get(index) for index in range(body.input_count)))


def _empty_gradient(argument: Tensor) -> Tensor:
    return torch.empty(argument.shape, dtype=argument.dtype, device=argument.device)


@torch._dynamo.allow_in_graph
def call_opaque(
    name: str, site: int, arguments: Any, template: object, world: Tensor | None, ticket: Tensor | None
) -> tuple[Tensor, ...] | None:
    """Run the operator, and return a tensor for each one in the description `template`."""
    declaration = declaration_of(name)
    inputs = Pieces([], merge_repeats=True)
    skeletons = tuple((place, inputs.add(part, declaration.parameter_at(place))) for place, part in arguments)
    written = {index for label, index in inputs.places if label.partition(".")[0] in declaration.mutates}
    writes_floats = any(is_differentiable(inputs.tensors[index]) for index in written)

    results = Pieces(inputs.integers, merge_repeats=False)
    result = results.add(template, "result")
    written_storages = {storage for index in written for storage in storages_of(inputs.tensors[index])}
    returned = tuple(index for index, t in enumerate(results.tensors) if storages_of(t) & written_storages)
    templates = [tensor for index, tensor in enumerate(results.tensors) if index not in returned]

    forward = _Forward(declaration, skeletons, result, returned)
    if IS_EXPORTING.get():
        if declaration.function not in EXPORTABLE:
            raise RuntimeError(declaration.says("it cannot be exported. Make it a `torch.library.custom_op`."))
        found = forward(inputs.tensors, inputs.integers)
        return tuple(found[index] for _, index in results.places)
    first_labels = {index: label for label, index in reversed(inputs.places)}
    labels = tuple(first_labels.get(index, "") for index in range(len(inputs.tensors)))
    operands = Operands(
        tuple(inputs.tensors), labels, frozenset(written), (*inputs.integers, site), world, ticket, site
    )
    tracked = [place for place in inputs.places if is_autograd_recording() and inputs.tensors[place[1]].requires_grad]
    has_float_result = any(map(is_differentiable, templates))
    if tracked and not is_trial_run():
        declaration.check_gradient_can_flow([label for label, _ in tracked], has_float_result, writes_floats)
        if has_float_result and returned:
            problem = "it returns a mutated argument, through which no gradient flows. Return new tensors only."
            raise RuntimeError(declaration.says(problem))

    if tracked and has_float_result:
        left_out = always_none(declaration.backward, len(direct := _direct(inputs)))
        given = {index for position, index in enumerate(direct) if position not in left_out}
        wanted = tuple(sorted({index for _, index in tracked} & given))
        backward = _Backward(forward, len(inputs.tensors), direct, wanted, _direct(results))
        outputs = list(_Differentiable.apply((backward, operands, templates), *inputs.tensors))
    else:
        operands = operands._replace(has_grad=is_autograd_recording() and not tracked)
        with torch.no_grad():
            outputs = call_operator(declaration, forward, operands, templates)  # type: ignore[arg-type]
    tensors = [tensor if index in returned else outputs.pop(0) for index, tensor in enumerate(results.tensors)]
    return tuple(tensors[index] for _, index in results.places) or None


#: For `may_have_effects`.
vars(call_opaque)["has_effects"] = lambda name, *_: not declaration_of(name).pure


def _direct(pieces: Pieces) -> tuple[int, ...]:
    """The indices of the tensors that are not attributes."""
    return tuple(index for label, index in pieces.places if "." not in label)
