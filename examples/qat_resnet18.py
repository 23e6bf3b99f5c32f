"""Quantisation-aware training of torchvision's resnet18, compiled to one graph, on random images.

Trains an eager and a compiled copy side by side, converts the compiled one to int8, and compares their step times.
"""

import argparse
import statistics
import time

import torch
import torchvision
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx

import dynamo_subclass_fix  # noqa: F401


def prepared_model(images):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).to(images.device).train()
    return prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (images,))


def trainer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(images, labels):
        clock = time.perf_counter if images.is_cuda else time.process_time
        start = clock()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item(), clock() - start

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="where to train")
    parser.add_argument("--steps", type=int, default=10, help="the first one compiles, and is not timed")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=64, help="height and width of the images")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    torch.manual_seed(0)
    images, labels = torch.randn(args.batch, 3, args.size, args.size), torch.randint(10, (args.batch,))
    images, labels = images.to(args.device), labels.to(args.device)
    model = prepared_model(images)
    eager_step = trainer(prepared_model(images))
    compiled_step = trainer(torch.compile(model, backend=args.backend, fullgraph=True))

    times = []
    for index in range(args.steps):
        (eager_loss, eager_time), (loss, compiled_time) = eager_step(images, labels), compiled_step(images, labels)
        print(f"step {index}: loss {loss:.6f}, eager {eager_loss:.6f}")
        times.append((compiled_time, eager_time))

    ratios = sorted(compiled / eager for compiled, eager in times[1:])
    print(f"eager step: {statistics.median(eager for _, eager in times[1:]) * 1000:.0f} ms")
    print(f"step time, compiled / eager: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print("int8 model predicts", convert_fx(model.eval().cpu())(images.cpu()).argmax(1).tolist())


if __name__ == "__main__":
    main()
