"""OPT, BART and Whisper compare a random number with their `layerdrop` before each layer, even where that is 0."""

import torch
import transformers  # noqa: F401
from _libraries import as_code_of

import dynamo_subclass_fix  # noqa: F401


def run_layers(x, layerdrop):
    for _ in range(2):
        dropout_probability = torch.rand([])
        if dropout_probability < layerdrop:
            continue
        x = x + torch.rand(3)
    return x


def main():
    eager, results = as_code_of("transformers", run_layers), []
    for run in (eager, torch.compile(eager, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append((run(torch.ones(3), 0.0), torch.rand(2)))
    torch.testing.assert_close(*results)


if __name__ == "__main__":
    main()
