import pytest
import torch
import torch._dynamo

import dynamo_subclass_fix
from harness import needs_torch

pytestmark = needs_torch(2, 1, "disallow_in_graph accepts anything")


def kernel(x):
    return x.data_ptr()


def error_from(argument):
    with pytest.raises(Exception) as caught:
        torch._dynamo.disallow_in_graph(argument)
    return caught.value


@pytest.mark.parametrize("argument", [kernel, [kernel]], ids=["function", "list"])
def test_advice_is_added_once_to_torchs_own_error(argument):
    with dynamo_subclass_fix.disabled("disallow-in-graph-message"):
        stock = error_from(argument)
    error = error_from(argument)
    assert type(error) is type(stock)
    assert str(error).removeprefix(str(stock)).splitlines()[1:] == [
        "To keep Dynamo from tracing `kernel`, use one of these instead:",
        "  @dynamo_subclass_fix.opaque(like=...)  stays in one graph, with the function as one operator",
        "  @torch.compiler.disable                steps out of the graph, which breaks it at each call",
    ]


def test_other_errors_and_proper_uses_are_untouched():
    assert "opaque" not in str(error_from(3))

    def allowed(x):
        return x

    torch._dynamo.allow_in_graph(allowed)
    assert torch._dynamo.disallow_in_graph(allowed) is allowed
