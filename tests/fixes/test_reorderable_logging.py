import pytest
import torch

from harness import needs_torch

pytestmark = needs_torch(2, 4, "the patch is not available")


@pytest.mark.parametrize("fullgraph", [True, False])
def test_reorderable_function_is_heard_from_called_functions(same_output, fullgraph):
    def report(*values, label):
        print(label, values)

    def inner(x):
        y = x + 1
        report(y, [1], label="inner")
        return y.mul_(2)

    def program(x):
        report(x, label="outer")
        return inner(inner(x))

    with torch._dynamo.config.patch(reorderable_logging_functions={report}):
        assert len(same_output(program, fullgraph=fullgraph)) == 1
