"""Time the host's share of a training step on XLA:CPU, and print Markdown tables. Run it on an idle machine."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

os.environ["PJRT_DEVICE"] = "CPU"

import graphs
import images
import jobs
import loops
import models
import saving
import scaling
import sending

from fastai_xla.all import xla_release


def _quietly(fn, *args):
    with open(os.devnull, "w") as sys.stdout:  # the progress bars are still drawn
        try:
            return fn(*args)
        finally:
            xla_release()
            sys.stdout = sys.__stdout__


def in_new_process(fn, *args):
    "The process is like a new notebook: it has imported fastai, but not torch_xla."
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_quietly, fn, *args).result()


def _unless_dynamo_fails(name, loop):
    from torch._dynamo.exc import TorchDynamoException

    with suppress(TorchDynamoException):  # as it does on fastai's tensor subclasses, which a U-Net has inside
        return loops.measure(name, loop)


def measure(name, loop):
    return in_new_process(_unless_dynamo_fails if "torch.compile" in loop else loops.measure, name, loop)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--loops", nargs="+", choices=loops.LOOPS, default=loops.LOOPS)
    parser.add_argument("--no-scaling", action="store_true")
    parser.add_argument("--no-graphs", action="store_true")
    args = parser.parse_args()
    header(
        "Model", "Loop", "ms a step", "Speed", "Compiles", "Graphs a step", "Reads a step", "First step, s", "Peak MB"
    )
    for name in args.models:
        found = {loop: measure(name, loop) for loop in dict.fromkeys([*args.loops, "hand-written"])}
        for loop, m in found.items():
            if m is None:
                row(name, loop, "Dynamo fails", *[""] * 6)
                continue
            pace = f"{1e3 * m['time']:.1f}", f"{found['hand-written']['time'] / m['time']:.2f}×"
            counts = str(m["compiles"]), f"{m['graphs']:.2f}", f"{m['reads']:.2f}"
            row(name, loop, *pace, *counts, f"{m['first']:.0f}", f"{m['peak']:.0f}")
    if not args.no_scaling:
        header("Figure", "Result")
        for part in (scaling, sending, saving, jobs, images):
            for cells in in_new_process(part.measure):
                row(*cells)
    if not args.no_graphs:
        print()
        graphs.print_table()


if __name__ == "__main__":
    main()
