"""Say what to use instead when `disallow_in_graph` is given a plain function.

It only takes torch's own operators out of graphs, but its name attracts people who want a kernel left untraced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch._dynamo import decorators

from dynamo_subclass_fix.patching.seams import Seams

_ADVICE = """
To keep Dynamo from tracing `{name}`, use one of these instead:
  @dynamo_subclass_fix.opaque(like=...)  stays in one graph, with the function as one operator
  @torch.compiler.disable                steps out of the graph, which breaks it at each call"""


def install(seams: Seams) -> None:
    # The helper is looked up at each call, so this also serves names that were imported earlier.
    seams.wrap(decorators, "_disallow_in_graph_helper", _advising_helper, expects=("throw_if_not_allowed",))


def _advising_helper(original: Callable[..., Callable], *args: object, **kwargs: object) -> Callable[..., object]:
    return functools.partial(_disallow, original(*args, **kwargs))


def _disallow(original: Callable[..., object], function: object) -> object:
    try:
        return original(function)
    except Exception as error:  # Its class differs between releases.
        if callable(function) and "already allowed callable" in str(error):
            error.args = (str(error) + _ADVICE.format(name=getattr(function, "__name__", function)),)
        raise
