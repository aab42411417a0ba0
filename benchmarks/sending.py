"""What a warm call costs besides its epoch, when the dataset is a long list of tensor pairs."""

import statistics
import time

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from scaling import seconds
from torch import nn

import fastai_xla.all  # noqa: F401


class Epoch(Callback):
    "Times the batches of the last epoch, on the worker."

    def before_epoch(self):
        self.began = time.perf_counter()

    def after_validate(self):
        self.seconds = time.perf_counter() - self.began


def measure(count=100_000, cores=1):
    "Rows for the table of figures: the median of three warm calls that do nothing, against a second epoch."
    items = list(zip(torch.rand(count, 64), torch.randint(10, (count,)), strict=True))
    dls = DataLoaders.from_dsets(items[1000:], items[:1000], bs=64)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    learn = Learner(dls, model, CrossEntropyLossFlat())
    learn.xla_fit(2, cbs=(epoch := Epoch()), num_cores=cores)
    fixed = statistics.median(seconds(learn.xla_run, lambda learn: None, num_cores=cores) for _ in range(3))
    figure = f"Sending a list of {count:,} tensor pairs to warm workers, and checking it for changes afterwards"
    return [(figure, f"{fixed:.2f} s a call, {fixed / epoch.seconds:.2f} of an epoch's {epoch.seconds:.1f} s")]


if __name__ == "__main__":
    print(*measure()[0], sep=": ")
