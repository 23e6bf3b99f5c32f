"""A compiled function raises if it is called while another thread traces with FX, as each compilation does."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dynamo_subclass_fix  # noqa: F401


def main():
    serve, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(3)
    results = [serve(x)]

    def traced_meanwhile(y):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(serve, x).result())
        return y + 1

    make_fx(traced_meanwhile)(x.clone())
    assert torch.equal(*results)


if __name__ == "__main__":
    main()
