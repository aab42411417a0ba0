"""Five ways to train one model on one device. Each runs a few steps to compile, then the timed epochs."""

import itertools
import time
from pathlib import Path

import models
import torch
from fastai.callback.core import Callback

import fastai_xla.all  # noqa: F401

WARM_UP = 8  # steps
EPOCHS = 3  # the fastest counts, because other work on the machine can only add time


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
    order = 100

    def before_fit(self):
        self.start = reading()

    def after_fit(self):
        self.end = reading()


class FirstStep(Callback):
    def after_batch(self):
        self.first = reading()
        self.run = False


def through_fastai(learn, fit, name, steps):
    fit(1, cbs=(warm_up := FirstStep()))
    fit(1)
    learn.dls = models.loaders(name, steps).to(learn.dls.device)
    epochs = [Readings() for _ in range(EPOCHS)]
    for epoch in epochs:
        fit(1, cbs=epoch)
    return warm_up.first, [(epoch.start, epoch.end) for epoch in epochs]


def library(name, steps, replay):
    learn = models.learner(name, WARM_UP)
    return through_fastai(
        learn, lambda *a, **kw: learn.xla_fit_one_cycle(*a, **kw, num_cores=1, replay=replay), name, steps
    )


def stock_fastai(name, steps):
    import torch_xla

    class Sync(Callback):
        order = -20

        def after_batch(self):
            torch_xla.sync()

    learn = models.learner(name, WARM_UP).add_cb(Sync())
    learn.dls.to(torch_xla.device())
    learn.model.to(torch_xla.device())
    return through_fastai(learn, learn.fit_one_cycle, name, steps)


def hand_written(name, steps, compiled):
    "The loop of torch_xla's guide. `MpDeviceLoader` ends each step's graph."
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    make, _, bs, _ = models.MODELS[name]
    model = make().to(torch_xla.device())
    opt = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model, backend="openxla") if compiled else model

    def epoch(dataset):
        for *inputs, target in MpDeviceLoader(
            torch.utils.data.DataLoader(dataset, bs, shuffle=True), torch_xla.device()
        ):
            torch.nn.functional.cross_entropy(forward(*inputs), target).backward()
            opt.step()
            opt.zero_grad()
        return reading()

    first, dataset = epoch(models.dataset(name, 1)), models.dataset(name, steps)
    ends = [epoch(models.dataset(name, WARM_UP)), *(epoch(dataset) for _ in range(EPOCHS))]
    return first, list(itertools.pairwise(ends))


LOOPS = {
    "stock fastai": stock_fastai,
    "hand-written": lambda name, steps: hand_written(name, steps, compiled=False),
    "hand-written, torch.compile": lambda name, steps: hand_written(name, steps, compiled=True),
    "fastai_xla, replay=False": lambda name, steps: library(name, steps, replay=False),
    "fastai_xla": lambda name, steps: library(name, steps, replay=True),
}


def measure(name, loop):
    "One row of the table. Call it in a new process."
    steps, began = models.MODELS[name][3][loop == "fastai_xla"], time.time()
    first, epochs = LOOPS[loop](name, steps)
    (start, end), last = min(epochs, key=lambda pair: pair[1]["time"] - pair[0]["time"]), epochs[-1][1]
    each = {key: (end[key] - start[key]) / steps for key in ("time", "graphs", "reads")}
    return each | dict(compiles=last["compiles"], first=first["time"] - began, peak=last["peak"])
