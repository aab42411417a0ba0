"""The host's CPU time for a replayed step: under each engine, and with gradient checkpointing.

It is the time of the thread that runs the step's Python, so neither the CPU's arithmetic nor a busy machine counts.
"""

import argparse
import time
import warnings

import models
from fastai.callback.core import Callback

from fastai_xla.all import xla_release

STEPS, EPOCHS = 48, 4
ENGINES = {"a process for each core": dict(num_cores=1), "SPMD on 2 cores": dict(num_cores=2, spmd=True)}
CHECKPOINTS = {"none": None, "not reentrant": False, "reentrant": True}


class HostTime(Callback):
    "Of a step in each training pass, in seconds."

    def before_fit(self):
        self.seconds = []

    def before_train(self):
        self.began = time.thread_time()

    def after_train(self):
        self.seconds.append((time.thread_time() - self.began) / self.n_iter)


def host_time(name, reentrant=None, **options):
    learn = models.learner(name, STEPS * options["num_cores"])
    if reentrant is not None:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is not in every release
            learn.model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        learn.model.model.enable_input_require_grads()
    with learn.no_bar(), learn.no_logging():
        learn.xla_fit_one_cycle(EPOCHS, cbs=(timer := HostTime()), **options)
    assert not (reasons := learn.xla_report().traced_because), reasons
    return min(timer.seconds[1:])


def print_rows(name, times):
    first = next(iter(times.values()))
    for case, seconds in times.items():
        print(f"| {name} | {case} | {1e3 * seconds:.1f} | {seconds / first:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=models.MODELS, default=["thin ResNet-18", "thin BERT"])
    parser.add_argument("--checkpointed", nargs="*", choices=models.MODELS, default=["thin Llama with LoRA"])
    args = parser.parse_args()
    print("| Model | Case | ms a step | Ratio |\n| --- | --- | --- | --- |")
    for name in args.models:
        print_rows(name, {engine: host_time(name, **options) for engine, options in ENGINES.items()})
    for name in args.checkpointed:
        print_rows(name, {f"checkpoints: {k}": host_time(name, v, num_cores=1) for k, v in CHECKPOINTS.items()})
    xla_release()
