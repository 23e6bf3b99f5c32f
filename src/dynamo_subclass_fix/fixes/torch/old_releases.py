"""Where the things that these patches wrap are found on each release."""

from __future__ import annotations

from typing import Any

from dynamo_subclass_fix.torch_api.release import RELEASE

#: A function of `torch.fx._symbolic_trace`, which each compiled function holds in its closure under the same name.
FX_CHECK = "is_fx_tracing" if RELEASE < (2, 9) else "is_fx_symbolic_tracing"
#: The module and the function in which AOTAutograd compiles a graph that has a backward pass, and its parameters.
AUTOGRAD_STAGE = (
    ("torch._functorch.aot_autograd", "aot_dispatch_autograd", ("flat_fn", "flat_args", "aot_config"))
    if RELEASE < (2, 9)
    else ("torch._functorch._aot_autograd.graph_compile", "aot_stage2_autograd", ("aot_state",))
)
CACHES_AUTOGRAD_GRAPHS = RELEASE >= (2, 5)


def forward_metadata(*args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of `AUTOGRAD_STAGE`."""
    return kwargs["fw_metadata"] if RELEASE < (2, 9) else args[0].fw_metadata
