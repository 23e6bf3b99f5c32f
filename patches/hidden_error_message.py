"""On torch 2.0, a `KeyError` for a tuple is replaced by a `TypeError` from Dynamo's own error handler."""

import torch
import torch._dynamo

import dynamo_subclass_fix  # noqa: F401


def look_up(x):
    scales = {(1, 2): 0.5}
    return x * scales[3, 4]


def main():
    cause = None
    try:
        torch.compile(look_up, backend="eager")(torch.ones(2))
    except torch._dynamo.exc.InternalTorchDynamoError as error:
        cause = error.__cause__
    assert isinstance(cause, KeyError) and "(3, 4)" in str(cause), cause


if __name__ == "__main__":
    main()
