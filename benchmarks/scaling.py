"""What repeating a call, running for long and adding data cost."""

import time

import models
import psutil
import torch
from fastai.callback.core import Callback
from fastai.data.load import DataLoader
from loops import reading
from torch.utils.data import TensorDataset

from fastai_xla.all import xla_release

MODEL = "tabular"


def seconds(call, *args, **kwargs):
    began = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - began


def memory(learn=None):
    return psutil.Process().memory_info().rss / 2**20


def repeated_calls():
    xla_release()
    learn, times, sizes, compiles = models.learner(MODEL, 50), [], [], []
    for _ in range(21):
        times.append(seconds(learn.xla_fit_one_cycle, 1, num_cores=1))
        sizes.append((learn.xla_run(memory, num_cores=1), memory()))
        compiles.append(learn.xla_run(lambda learn: reading()["compiles"], num_cores=1))
    yield (
        "A repeated one-epoch call",
        f"{times[1] / times[0]:.2f} of the first's time, {compiles[1] - compiles[0]} compiles",
    )
    for side, where in enumerate(("worker", "notebook")):
        yield f"The {where}'s memory after calls 1, 11 and 21", ", ".join(f"{s[side]:.0f}" for s in sizes[::10]) + " MB"


def long_run():
    class Memory(Callback):
        sizes = ()

        def after_epoch(self):
            for kept in (self.recorder.losses, self.recorder.lrs, *self.param_scheduler.hps.values()):
                kept.clear()
            self.sizes += (memory(),)

    models.learner(MODEL, 1000).xla_fit_one_cycle(11, cbs=(seen := Memory()), num_cores=1)
    yield (
        "The worker's memory after 1,000, 6,000 and 11,000 steps, the recorder's lists aside",
        ", ".join(f"{s:.0f}" for s in seen.sizes[::5]) + " MB",
    )


def more_data():
    small, large = (seconds(models.learner(MODEL, steps).xla_fit_one_cycle, 1, num_cores=1) for steps in (500, 5000))
    yield "An epoch of 5,000 steps", f"{large / small:.1f} times the time of 500"


def many_predictions():
    learn, found = models.learner(MODEL, 1), []
    for rows in (10_000, 100_000, 1_000_000):  # the first starts the workers
        dl = DataLoader(TensorDataset(*models.MODELS[MODEL].inputs(rows), torch.zeros(rows, dtype=torch.long)), bs=1000)
        took = seconds(learn.xla_get_preds, dl=dl, num_cores=2)
        found.append((took, learn.xla_run(lambda learn: reading()["peak"], num_cores=2)))
    (_, base), (time_a, peak_a), (time_b, peak_b) = found
    growth = f"the workers' peak grows by {peak_b - base:.0f} MB against {peak_a - base:.0f} MB"
    yield "Predicting 1,000,000 rows on 2 replicas", f"{time_b / time_a:.1f} times the time of 100,000; {growth}"


def report_cost():
    def share(learn):
        "Too small to see in the difference of two epochs, so count the clock's uses and time them apart."
        replica, uses = learn._xla_step.replica, []
        learn.fit_one_cycle(1)
        phase = replica.phase
        replica.phase = lambda *args, **kwargs: uses.append(1) or phase(*args, **kwargs)
        epoch = seconds(learn.fit_one_cycle, 1)
        del replica.phase

        def use_as_often():
            for _ in uses:
                with phase("tracing"):
                    pass

        return seconds(use_as_often) / epoch

    found = models.learner("thin ResNet-18", 400).xla_run(share, num_cores=1)
    yield "Keeping time for `xla_report`, on the thin ResNet-18", f"{found:.1%} of a replayed step"


def measure():
    return [row for part in (repeated_calls, long_run, more_data, report_cost, many_predictions) for row in part()]
