"""print, warnings.warn and logging are refused under fullgraph=True."""

import contextlib
import io
import logging
import warnings

import torch

import dynamo_subclass_fix  # noqa: F401


def main():
    def double(x):
        y = x * 2
        print("doubled to", y)
        logging.getLogger("reproducer").debug("not shown at the default level")
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return y

    compiled = torch.compile(double, backend="aot_eager", fullgraph=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        compiled(torch.tensor(1))
        compiled(torch.tensor(2))
    assert printed.getvalue() == "doubled to tensor(2)\ndoubled to tensor(4)\n"
    assert [str(warning.message) for warning in warned].count("careful") == 2


if __name__ == "__main__":
    main()
