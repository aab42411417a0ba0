"""Two equal jobs under `xla_map`, against the same two started by hand as two scripts."""

import subprocess
import sys
import time

import models
from fastai.torch_core import set_seed

from fastai_xla.all import xla_map, xla_release

MODEL, STEPS, EPOCHS = "thin ResNet-18", 400, 4


def job(seed):
    set_seed(seed)
    learn = models.learner(MODEL, STEPS).to_xla(1)  # no worker and no transfer, so a script has its fastest way
    learn.fit_one_cycle(EPOCHS)
    return learn


def _by_hand():
    scripts = [subprocess.Popen([sys.executable, __file__, seed], stdout=subprocess.DEVNULL) for seed in "01"]
    if [script.wait() for script in scripts] != [0, 0]:
        raise RuntimeError("A script has failed.")


def _seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def measure():
    "Both start cold: each process imports, compiles and trains. `xla_map` also brings the two learners back."
    xla_release()
    mapped, by_hand = _seconds(lambda: xla_map(job, range(2), num_cores=2)), _seconds(_by_hand)
    return [
        (
            f"Two jobs of {MODEL}, {EPOCHS * STEPS:,} steps each, with `xla_map` and as two scripts",
            f"{mapped:.1f} s and {by_hand:.1f} s: {mapped / by_hand:.2f} times as long",
        )
    ]


if __name__ == "__main__":
    job(int(sys.argv[1]))
