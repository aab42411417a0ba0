"""Compile a training step at real sizes, without running it, beside a hand-written torch_xla loop's.

The figures are XLA:CPU's, for one device, with Adam. They are counts, so a busy machine does not change them.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

from fastai.data.core import DataLoaders
from fastai.learner import Learner
from real_models import JOBS
from torch.nn.functional import cross_entropy

from fastai_xla.all import hf_learner
from fastai_xla.options import Options
from fastai_xla.preflight.client import TracingProcess, environment
from fastai_xla.preflight.programs import Estimate

BOUND = 1.05
COLUMNS = "Model", "Loop", "Memory, MiB", "Arithmetic, GFLOP", "Gathered, MiB", "Scattered, MiB", "Operations"


class Comparison(NamedTuple):
    ours: Estimate
    by_hand: Estimate
    recomputed: float

    @property
    def memory(self):
        return self.ours.memory / self.by_hand.memory

    @property
    def arithmetic(self):
        "Apart from what is computed twice on purpose."
        return self.ours.flops / (self.by_hand.flops + self.recomputed)


def _set_flags(folder):
    os.environ.update(environment(1, folder))


def _by_hand(*args):
    import hand_graph

    return hand_graph.measure(*args)


def _ours(tracer, job, bf16):
    dls = DataLoaders([job.batch] * 2, [], device="cpu")
    learn = hf_learner(dls, job.model) if isinstance(job.batch, dict) else Learner(dls, job.model, cross_entropy)
    dls.n_inp = len(job.batch) - 1
    tracer.load(learn.to_bf16() if bf16 else learn, (), Options(1))
    trace = tracer.trace(Fraction(1), estimates=True)
    assert not (trace.fallbacks or trace.reads), f"The step is not one graph: {trace.fallbacks + trace.reads}"
    (program,) = trace.programs["training"]
    return program.estimate


@contextmanager
def comparing():
    "Yields a function that gives the `Comparison` for one of `JOBS`. Each loop has a process of its own."
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_flags, (folder,)) as pool,
        TracingProcess() as tracer,
    ):

        def compare(name, layers=None, bf16=False):
            job, by_hand = JOBS[name](layers), pool.submit(_by_hand, name, layers, bf16).result()
            return Comparison(_ours(tracer, job, bf16), by_hand, job.recomputed)

        yield compare


def cells(costs):
    sizes = costs.memory / 2**20, costs.flops / 1e9, costs.gathered / 2**20, costs.scattered / 2**20, costs.operations
    return [f"{size:,.0f}" for size in sizes]


def print_table(names=JOBS, layers=None, bf16=False):
    "Returns whether every step is within the bounds."

    def row(*cells):
        print("|", " | ".join([*cells, *[""] * (len(COLUMNS) - len(cells))]), "|", flush=True)

    row(*COLUMNS)
    row(*["---"] * len(COLUMNS))
    ratios = []
    with comparing() as compare:
        for name in names:
            found = compare(name, layers, bf16)
            row(name, "hand-written", *cells(found.by_hand))
            row(name, "fastai_xla", *cells(found.ours))
            ratios += [found.memory, found.arithmetic]
            row(name, "ratio", *(f"{ratio:.3f}" + f", over {BOUND}" * (ratio > BOUND) for ratio in ratios[-2:]))
    return all(ratio <= BOUND for ratio in ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--layers", type=int, help="at most so many in each stage, for a quicker look")
    parser.add_argument("--bf16", action="store_true", help="mixed precision in both loops")
    args = parser.parse_args()
    sys.exit(not print_table(args.models, args.layers, args.bf16))
