"""What `XLAResume` costs a run."""

import tempfile
import time
from pathlib import Path

import models
from fastai.vision.all import Image, ImageDataLoaders, Learner, Resize, aug_transforms, get_image_files, nn, noop

from fastai_xla.all import XLAResume

MODEL, SAVES, FILES = "ResNet-18", 4, 100_000


def _time_saves(learn, folder):
    "The seconds that each save holds the training, the CPU seconds of each write, and the seconds of one vote."
    from fastai_xla.checkpoints.folder import Folder
    from fastai_xla.checkpoints.run import Run

    timed = [(Run, "_save", time.perf_counter), (Folder, "write", time.thread_time), (Run, "_vote", time.perf_counter)]
    found, originals = [[] for _ in timed], [getattr(cls, name) for cls, name, _ in timed]

    def timing(method, clock, seconds):
        def run(*args, **kwargs):
            began = clock()
            try:
                return method(*args, **kwargs)
            finally:
                seconds.append(clock() - began)

        return run

    for (cls, name, clock), method, seconds in zip(timed, originals, found, strict=True):
        setattr(cls, name, timing(method, clock, seconds))
    try:
        learn.fit_one_cycle(SAVES, cbs=XLAResume(folder))
    finally:
        for (cls, name, _), method in zip(timed, originals, strict=True):
            setattr(cls, name, method)
    return [sum(seconds) / len(seconds) for seconds in found]


def _time_identity():
    "The seconds that it takes to identify an experiment on `FILES` images, and to list those."
    from fastai_xla.checkpoints.identity.experiment import Experiment

    with tempfile.TemporaryDirectory() as folder:
        Image.new("RGB", (8, 8)).save(first := Path(folder, "first.png"))
        image = first.read_bytes()
        first.unlink()
        for label in range(100):
            Path(folder, str(label)).mkdir()
            for i in range(FILES // 100):
                Path(folder, f"{label}/{i}.png").write_bytes(image)
        began = time.perf_counter()
        get_image_files(folder)
        listing = time.perf_counter() - began
        dls = ImageDataLoaders.from_folder(folder, valid_pct=0.2, item_tfms=Resize(8), batch_tfms=aug_transforms())
        (learn := Learner(dls, nn.Linear(1, 1))).create_opt()
        began = time.perf_counter()
        Experiment(learn, noop).describe()
        return time.perf_counter() - began, listing


def measure():
    "A run at the default interval would take hours to show so small a share, so its parts are timed and added up."
    learn = models.learner(MODEL, 4)
    with tempfile.TemporaryDirectory() as folder:
        held, writing, vote = learn.xla_run(_time_saves, folder, num_cores=1)
        size = (learn.path / folder / "model.pth").stat().st_size / 2**20
    identifying, listing = _time_identity()
    every = XLAResume("run").every
    return [
        (
            f"An `XLAResume` checkpoint of {MODEL} with Adam, {size:.0f} MB",
            f"holds the training for {held:.2f} s; its write takes {writing:.2f} s of CPU in a thread",
        ),
        (
            f"Both, every {every:.0f} s, and a decision each second",
            f"{(held + writing) / every + vote:.2%} of the run",
        ),
        (
            f"Identifying an experiment on {FILES:,} image files",
            f"{identifying:.2f} s; `get_image_files` lists them in {listing:.2f} s",
        ),
    ]
