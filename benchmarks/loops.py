"""Ways to train one model on one device. Each runs a few steps to compile, then the timed epochs."""

import itertools
import time
from functools import partial
from pathlib import Path

import models
import torch
from fastai.callback.core import Callback, CancelTrainException

import fastai_xla.all  # noqa: F401

WARM_UP = 8  # steps
EPOCHS = 2  # the fastest counts, because other work on the machine can only add time


def reading():
    "The clock and torch_xla's counters, once the device is idle."
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met

    xm.wait_device_ops()
    graphs, reads = ((met.metric_data(name) or [0])[0] for name in ("ExecuteTime", "TransferFromDeviceTime"))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) / 2**10
    return dict(
        time=time.time(), compiles=met.counter_value("UncachedCompile") or 0, graphs=graphs, reads=reads, peak=peak
    )


class Readings(Callback):
    "Makes the first epoch a short one, and takes a reading after the first step and after each epoch."

    order, run_valid = 100, False

    def __init__(self):
        self.first, self.ends = None, []

    def after_batch(self):
        self.first = self.first or reading()
        if not self.epoch and self.iter == WARM_UP:
            raise CancelTrainException
        self.run_train = not self.epoch  # so that the timed epochs have no callback of ours in their steps

    def after_epoch(self):
        self.ends.append(reading())


class KeepLoss(Callback):
    run_valid = False

    def after_batch(self):
        self.last = self.loss.item()


def through_fastai(fit, cbs=()):
    fit(EPOCHS + 1, cbs=[readings := Readings(), *cbs])
    return readings.first, readings.ends


def library(name, steps, replay=True, cbs=()):
    learn = models.learner(name, steps)
    return through_fastai(partial(learn.xla_fit_one_cycle, num_cores=1, replay=replay), cbs)


def stock_fastai(name, steps):
    import torch_xla

    class Sync(Callback):
        order = -20

        def after_batch(self):
            torch_xla.sync()

    learn = models.learner(name, steps).add_cb(Sync())
    learn.dls.to(torch_xla.device())
    learn.model.to(torch_xla.device())
    return through_fastai(learn.fit_one_cycle)


def hand_written(name, steps, compiled=None, accelerate=False):
    "The loop of torch_xla's guide, or of accelerate's. Its loader ends each step's graph."
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    model = models.MODELS[name].make().to(torch_xla.device()).train()
    opt, backward = torch.optim.AdamW(model.parameters()), torch.Tensor.backward
    on_device = partial(MpDeviceLoader, device=torch_xla.device())
    if accelerate:
        from accelerate import Accelerator

        accelerator = Accelerator()
        (model, opt), backward, on_device = accelerator.prepare(model, opt), accelerator.backward, accelerator.prepare
    forward = torch.compile(model, backend="openxla") if compiled == "model" else model

    def step(*batch):
        *inputs, target = batch
        backward(torch.nn.functional.cross_entropy(forward(*inputs).flatten(0, -2), target.flatten()))
        opt.step()
        opt.zero_grad()

    if compiled == "step":
        step = torch.compile(step, backend="openxla")

    def epoch(dataset):
        for batch in on_device(torch.utils.data.DataLoader(dataset, models.MODELS[name].bs, shuffle=True)):
            step(*batch)
        return reading()

    first, dataset = epoch(models.dataset(name, 1)), models.dataset(name, steps)
    return first, [epoch(models.dataset(name, WARM_UP)), *(epoch(dataset) for _ in range(EPOCHS))]


LOOPS = {
    "stock fastai": stock_fastai,
    "hand-written": hand_written,
    "accelerate": partial(hand_written, accelerate=True),
    "torch.compile, model": partial(hand_written, compiled="model"),
    "torch.compile, step": partial(hand_written, compiled="step"),
    "fastai_xla, replay=False": partial(library, replay=False),
    "fastai_xla, reading the loss": partial(library, cbs=[KeepLoss()]),
    "fastai_xla": library,
}


def measure(name, loop):
    "One row of the table. Call it in a new process."
    steps, began = models.MODELS[name].steps, time.time()
    first, ends = LOOPS[loop](name, steps)
    start, end = min(itertools.pairwise(ends), key=lambda pair: pair[1]["time"] - pair[0]["time"])
    each = {key: (end[key] - start[key]) / steps for key in ("time", "graphs", "reads")}
    return each | dict(compiles=ends[-1]["compiles"], first=first["time"] - began, peak=ends[-1]["peak"])
