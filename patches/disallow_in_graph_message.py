"""`disallow_in_graph` refuses a plain function without saying what would work."""

import torch._dynamo

import dynamo_subclass_fix  # noqa: F401


def kernel(x):
    return x.data_ptr()


def main():
    message = ""
    try:
        torch._dynamo.disallow_in_graph(kernel)
    except Exception as error:  # noqa: BLE001 - its class differs between releases
        message = str(error)
    assert "opaque" in message and "torch.compiler.disable" in message, message


if __name__ == "__main__":
    main()
