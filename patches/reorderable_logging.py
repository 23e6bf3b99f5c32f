"""A reorderable logging function that is called from a called function crashes Dynamo, or is never heard."""

import torch
import torch._dynamo

import dynamo_subclass_fix  # noqa: F401


def main():
    heard = []

    def report(value):
        heard.append(value.item())

    def inner(x):
        report(x + 1)
        return x * 2

    with torch._dynamo.config.patch(reorderable_logging_functions={report}):
        compiled = torch.compile(lambda x: inner(inner(x)), backend="aot_eager", fullgraph=True)
        compiled(torch.tensor(1))
    assert heard == [2, 3], f"the message is silently lost: heard {heard}"


if __name__ == "__main__":
    main()
