"""The host's CPU time for a replayed step: under each engine, and with gradient checkpointing.

It is the time of the thread that runs the step's Python, so neither the CPU's arithmetic nor a busy machine counts.
"""

import argparse
import time
import warnings

import models
from fastai.callback.core import Callback

from fastai_xla.all import xla_release

STEPS, ROUNDS = 16, 4
ENGINES = {"a process for each core": dict(num_cores=1), "SPMD on 2 cores": dict(num_cores=2, spmd=True)}
CHECKPOINTS = {"no checkpoints": None, "checkpoints": False, "reentrant checkpoints": True}


class HostTime(Callback):
    "Of a step in each training pass, in seconds. The passes take turns at the `forms` of checkpointing."

    def __init__(self, forms):
        self.forms, self.seconds = forms, []

    def before_train(self):
        warnings.filterwarnings("ignore", "`gradient_checkpointing_")  # not every release has their new names
        if (reentrant := self.forms[self.epoch % len(self.forms)]) is not None:
            self.model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        self.began = time.thread_time()

    def after_train(self):
        self.seconds.append((time.thread_time() - self.began) / self.n_iter)
        if self.forms[self.epoch % len(self.forms)] is not None:
            self.model.model.gradient_checkpointing_disable()


def host_times(name, forms=(None,), **options):
    "The least for each of `forms`."
    steps = max(STEPS, models.MODELS[name].steps // 4)
    learn, timer = models.learner(name, steps * options["num_cores"]), HostTime(forms)
    with learn.no_bar(), learn.no_logging():
        learn.xla_fit_one_cycle(ROUNDS * len(forms), cbs=timer, **options)
    assert not (reasons := learn.xla_report().traced_because), reasons
    return [min(timer.seconds[i :: len(forms)]) for i in range(len(forms))]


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
        print_rows(name, {engine: host_times(name, **options)[0] for engine, options in ENGINES.items()})
    for name in args.checkpointed:
        print_rows(name, dict(zip(CHECKPOINTS, host_times(name, [*CHECKPOINTS.values()], num_cores=1), strict=True)))
    xla_release()
