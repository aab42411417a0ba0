"""What it costs to send a long list of items to warm workers, and to answer after many steps."""

import os
import random
import statistics
import time

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.test_utils import synth_learner
from scaling import seconds
from torch import nn

import fastai_xla.all  # noqa: F401
from fastai_xla.options import Options
from fastai_xla.workers.transfer.arena import Arena
from fastai_xla.workers.transfer.changes import Changes
from fastai_xla.workers.transfer.parcel import Parcel
from fastai_xla.workers.transfer.remote_call import RemoteCall
from fastai_xla.workers.transfer.unpacking import Unpacked
from fastai_xla.workers.transfer.user_patches import Patches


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
    return [
        (figure, f"{fixed:.2f} s a call, {fixed / epoch.seconds:.2f} of an epoch's {epoch.seconds:.1f} s"),
        *growth(),
    ]


def reshuffled(count, size=4096):
    "The seconds to store buffers that the arena already holds, in another order."
    arena, buffers = Arena(), [memoryview(os.urandom(size)) for _ in range(count)]
    arena.store(buffers)
    taken = min(seconds(arena.store, random.sample(buffers, count)) for _ in range(3))
    os.close(arena.fd)
    return taken


def answer_after(steps, epoch=1000):
    "The seconds and the bytes of the answer to an epoch that ends after `steps` steps."
    parcel = Parcel(RemoteCall(synth_learner(), Learner.fit, (), {}, Options(), Patches()))
    unpacked = Unpacked([bytearray(part) for part in parcel.packed])
    changes, recorder = Changes(unpacked), unpacked.call.learn.recorder
    recorder.before_fit()
    for new in (steps - epoch, epoch):
        recorder.losses += torch.rand(new).unbind()
        recorder.lrs += torch.rand(new).tolist()
        began = time.perf_counter()
        packed = changes.answer(fetch=lambda tensors: tensors, zeroed=set(), final=False)
    return time.perf_counter() - began, sum(memoryview(part).nbytes for part in packed)


def growth():
    "Rows for the table of figures: two costs that must grow no faster than the job."
    answers = (f"{taken * 1000:.0f} ms and {size / 1000:.0f} kB" for taken, size in map(answer_after, (2000, 100_000)))
    return [
        ("Sending 20,000 reshuffled arrays again, against 2,000", f"{reshuffled(20_000) / reshuffled(2000):.1f} times"),
        ("Packing the answer to an epoch of 1,000 steps, after 2,000 steps and after 100,000", ", then ".join(answers)),
    ]


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=": ")
