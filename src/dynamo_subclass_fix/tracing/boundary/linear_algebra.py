"""`cholesky`, `inv` and their kin raise from a step that has no result. Older compilers drop that step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from dynamo_subclass_fix.torch_api.operators import UNCAPTURABLE, define_operator
from dynamo_subclass_fix.torch_api.tensors import tensors_of
from dynamo_subclass_fix.tracing.boundary.old_releases import DROPS_CHECKS_OF_LINEAR_ALGEBRA


def _raise_errors(info: Tensor, name: str) -> Tensor:
    """Returns one, by which the result is multiplied so that it depends on this."""
    torch.ops.aten._linalg_check_errors(info, name, is_matrix=not info.dim())
    return info.new_ones(())


_check = define_operator(
    "check_linear_algebra",
    "(Tensor info, str name) -> Tensor",
    _raise_errors,
    lambda info, name: info.new_empty(()),
    UNCAPTURABLE,
)


def checked_cholesky(*args: Any, **kwargs: Any) -> Tensor:
    result, info = linalg.cholesky_ex(*args, **kwargs)
    return result * _check(info, "linalg.cholesky")


def checked_inv(*args: Any, **kwargs: Any) -> Tensor:
    result, info = linalg.inv_ex(*args, *kwargs.values())
    return result * _check(info, "linalg.inv")


def checked_solve(*args: Any, **kwargs: Any) -> Tensor:
    result, info = linalg.solve_ex(*args, **kwargs)
    return result * _check(info, "torch.linalg.solve")


def checked_lu_factor(*args: Any, **kwargs: Any) -> object:
    result, pivots, info = linalg.lu_factor_ex(*args, **kwargs)
    one = _check(info, "torch.linalg.lu_factor")
    return vars(torch.return_types)["linalg_lu_factor"]((result * one, pivots * one))


_CHECKED: dict[object, Callable[..., object]] = {
    linalg.cholesky: checked_cholesky,
    linalg.inv: checked_inv,
    torch.inverse: checked_inv,
    "inverse": checked_inv,
    linalg.solve: checked_solve,
    linalg.lu_factor: checked_lu_factor,
}


def _cast_as_autocast_would(node: Node) -> None:
    """It has no rule for most of the forms that report a failure."""
    dtype = tensors_of(node)[0].dtype
    for operand in node.all_input_nodes:
        if any(fake.dtype != dtype for fake in tensors_of(operand)):
            with node.graph.inserting_before(node):
                node.replace_input_with(operand, node.graph.call_method("to", (operand, dtype)))


def keep_checks(root: GraphModule) -> None:
    if not DROPS_CHECKS_OF_LINEAR_ALGEBRA:
        return
    for module in (each for each in root.modules() if isinstance(each, GraphModule)):
        calls = (node for node in module.graph.nodes if node.op in ("call_function", "call_method"))
        found = [node for node in calls if node.target in _CHECKED and node.kwargs.get("out") is None]
        for node in found:
            if all(type(fake) is FakeTensor for fake in tensors_of(*node.all_input_nodes)):
                _cast_as_autocast_would(node)
                node.op, node.target = "call_function", _CHECKED[node.target]
                node.kwargs = {name: value for name, value in node.kwargs.items() if name != "out"}
        if found:
            module.recompile()
