"""A gradient that arrives as an instance, which AOTAutograd would refuse as it has traced a plain one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch.fx import Node

from dynamo_subclass_fix.torch_api.autograd import is_function_node
from dynamo_subclass_fix.torch_api.compilation import Note
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.memory import steps_in_one_memory
from dynamo_subclass_fix.tracing.classes import is_traced_class, is_users_wrapper

_HAS_OWN_BACKWARD: Note[bool] = Note("has its own backward", bool)


def note_backward(output: OutputGraph) -> None:
    _HAS_OWN_BACKWARD.set(output, True)


def has_traced_a_backward(output: OutputGraph) -> bool:
    """Whether the graph holds a hook, or an `autograd.Function`, whose Python would see the gradient's class."""
    return _HAS_OWN_BACKWARD.of(output)


def take_instances_as_gradients(function: Any, has_own_backward: bool) -> None:
    """Autograd's own steps compute on the values alone, and those that compute nothing pass the very object on."""
    backward = function.backward

    @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
    def run(ctx: object, *given: Any) -> object:
        kinds = set(map(type, unboxed(given)))
        if any(map(is_traced_class, kinds)):
            return _run_on_aliases(backward, ctx, unboxed(given), unboxed(given) is not given, has_own_backward)
        try:
            return backward(ctx, *given)
        except (RuntimeError, AssertionError) as error:
            cls = next(filter(is_users_wrapper, kinds), None)
            if cls is None or not is_about_a_gradient(error):
                raise
            raise RuntimeError(
                f"dynamo_subclass_fix: a gradient arrives as a {cls.__name__}, but the backward pass was compiled for "
                f"another class. Compile the code that uses the {cls.__name__} together with this graph, or neither."
            ) from error

    function.backward = staticmethod(run)


def unboxed(given: Sequence[Any]) -> Sequence[Any]:
    """Newer releases pass the gradients in one list, which the backward pass empties."""
    return given[0] if len(given) == 1 and type(given[0]) is list else given


def is_about_a_gradient(error: Exception) -> bool:
    """Whether AOTAutograd has rejected a gradient for its class or its metadata."""
    text = str(error)
    return not text.startswith("dynamo_subclass_fix: ") and any(
        word in text for word in ("tangent", "grad_output", "guess")
    )


@never_a_root_frame
def refuse_instances(gradients: Sequence[object]) -> None:
    for cls in filter(is_traced_class, map(type, gradients)):
        raise RuntimeError(
            f"dynamo_subclass_fix: a gradient arrives as a {cls.__name__}, but a hook or an "
            "`autograd.Function` in the compiled code was traced for a plain one. Keep that code under "
            "`torch.compiler.disable`, or pass the gradient on as `gradient.as_subclass(torch.Tensor)`."
        )


def is_result_of_a_function(node: Node) -> bool:
    """Whether its gradient goes straight to an `autograd.Function`, which in eager would see that gradient's class."""
    for step in steps_in_one_memory(node):
        while step.target is operator.getitem:
            step = step.all_input_nodes[0]
        if is_function_node(step):
            return True
    return False


def _run_on_aliases(
    backward: Callable[..., Any], ctx: object, gradients: Sequence[Any], is_boxed: bool, has_own_backward: bool
) -> tuple[object, ...]:
    aliases, instances = list(gradients), {}
    for place, gradient in enumerate(gradients):
        if is_traced_class(type(gradient)):
            if has_own_backward:
                refuse_instances([gradient])
            aliases[place] = Tensor.as_subclass(gradient, Tensor)
            instances[id(aliases[place])] = gradient
    # The pass empties the list that it is given, and these ids must stay those of the aliases.
    results = backward(ctx, list(aliases)) if is_boxed else backward(ctx, *aliases)
    return tuple(instances.get(id(result), result) for result in results)
