"""Small learners on scikit-learn's digits, and comparisons with plain fastai."""

import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from fastai.vision.all import *
from sklearn.datasets import load_digits
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from fastai_xla.all import *

on, full = pytest.mark.on, pytest.mark.full
BS = 32  # the global batch size
WEIGHTS = dict(rtol=0, atol=1e-4)


def in_full(*values):
    "Values of a parameter that are tested only with `--full`."
    return [pytest.param(value, marks=full) for value in values]


def digits():
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32) / 16, torch.tensor(data.target)


def loaders(cores=1, train=200, valid=70, shuffle=True, data=None, dl_type=DataLoader, **kwargs):
    "Loaders whose batches add up to `BS` on `cores`."
    columns = data or digits()
    sets = [TensorDataset(*(c[part] for c in columns)) for part in (slice(train), slice(train, train + valid))]
    return DataLoaders(
        dl_type(sets[0], bs=BS // cores, shuffle=shuffle, drop_last=True, **kwargs),
        DataLoader(sets[1], bs=BS // cores),
    )


def mlp(*middle, outputs=10):
    return nn.Sequential(nn.Linear(64, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def wide(*middle):
    "Its first weight is too large for a bundle."
    return nn.Sequential(nn.Linear(64, 80), *middle, nn.Tanh(), nn.Linear(80, 10))


def learner(cores=1, model=mlp, dls=None, loss_func=None, metrics=accuracy, seed=0, **kwargs):
    "The same learner for the same `seed`. `dls` holds the options of `loaders`."
    set_seed(seed)
    dls = loaders(cores, **(dls or {}))
    return Learner(dls, model(), loss_func or CrossEntropyLossFlat(), metrics=metrics, **{"lr": 1e-2, **kwargs})


def both(cores, method, *args, make=learner, options=None, atol=1e-4, **kwargs):
    "Call `method` in plain fastai at the global batch size and on `cores`, and compare. Returns the second learner."
    plain = make(1)
    getattr(plain, method)(*args, **kwargs)
    learn = make(cores)
    getattr(learn, f"xla_{method}")(*args, **kwargs, num_cores=cores, **(options or {}))
    assert_same_training(learn, plain, atol)
    return learn


def refusal(learn, cores, epochs=1):
    "What the guard says of a fit inside `xla_run`, if anything. It is caught there, so that the workers stay warm."

    def fit(learn):
        try:
            learn.fit(epochs)
        except RuntimeError as error:
            return str(error)

    return learn.xla_run(fit, num_cores=cores)


def fit_around_graphs(learn, around):
    "Inside a call, fit an epoch in which `around(inputs, run)` runs each training graph and returns its outputs."
    graphs = learn._xla_step.replica.graphs

    def run_graph(key, inputs, run=graphs.run_graph):
        return around(inputs, partial(run, key, inputs)) if learn.training else run(key, inputs)

    graphs.run_graph = run_graph
    try:
        learn.fit(1)
    finally:
        del graphs.run_graph


def assert_same_weights(learn, other, atol=1e-4):
    assert_close(learn.model.state_dict(), other.model.state_dict(), rtol=0, atol=atol)


def numbers(rows):
    return [torch.tensor([math.nan if x is None else float(x) for x in row]) for row in rows]


def assert_same_training(learn, plain, atol=1e-4):
    assert learn.recorder.lrs == plain.recorder.lrs
    assert learn.recorder.iters == plain.recorder.iters
    assert_close(numbers([learn.recorder.losses]), numbers([plain.recorder.losses]), rtol=atol, atol=atol)
    assert_close(numbers(learn.recorder.values), numbers(plain.recorder.values), rtol=atol, atol=atol, equal_nan=True)
    assert_same_weights(learn, plain, atol)


class Unrolled(Module):
    "Takes long to compile, once the file `armed` exists."

    def __init__(self, length):
        self.length = length

    def forward(self, x):
        for _ in range(self.length if Path("armed").exists() else 0):
            x = x + 0 * (x @ x.T @ x).tanh()
        return x


def rank():
    "Inside a call, the core's global ordinal."
    import torch_xla.runtime as xr

    return xr.global_ordinal()


def counts():
    "Inside a call, torch_xla's counters for the process."
    import torch_xla.debug.metrics as met

    compiles = met.counter_value("UncachedCompile") or 0
    executed = sum((met.metric_data(name) or [0])[0] for name in ("ExecuteTime", "ExecuteReplicatedTime"))
    reads = (met.metric_data("TransferFromDeviceTime") or [0])[0]
    return AttrDict(compiles=compiles, graphs=executed, reads=reads)


class Counts(Callback):
    "How much the counters grow in each epoch, and in its training pass."

    def before_fit(self):
        self.epochs, self.passes = [], []

    def since_start(self):
        import torch_xla.core.xla_model as xm

        xm.wait_device_ops()
        return AttrDict({name: value - self.start[name] for name, value in counts().items()})

    def before_epoch(self):
        import torch_xla.core.xla_model as xm

        xm.wait_device_ops()
        self.start = counts()

    def after_train(self):
        self.passes.append(self.since_start())

    def after_epoch(self):
        self.epochs.append(self.since_start())


def reads_in_a_pass(steps, cores, bundled=True):
    "One for each window's losses, one to compare the cores' weights, and one at each end for the bundles."
    return cores * (steps // 8 + 1 + (cores > 1) + 2 * bundled)


class LoaderProcesses(Callback):
    "Those that the core has at the end of each epoch."

    def before_fit(self):
        self.by_epoch = []

    def after_epoch(self):
        self.by_epoch.append(sorted(pid for feed in self.learn._loaders._feeds for pid in feed.workers))

    def assert_same_each_epoch(self):
        first, *later = self.by_epoch
        assert first and later and all(pids == first for pids in later), self.by_epoch


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants():
    "The running processes that this one has started, even if their parents have died."
    mine = os.environ["STARTED_BY"]
    others = (p for p in psutil.process_iter(["environ", "cmdline"]) if p.pid != os.getpid())
    # A test's own `spawn` pool leaves multiprocessing's tracker running until this process ends.
    others = (p for p in others if "multiprocessing.resource_tracker" not in " ".join(p.info["cmdline"] or ()))
    return [p.pid for p in others if (p.info["environ"] or {}).get("STARTED_BY") == mine and is_running(p.pid)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s"
        time.sleep(0.05)


def script(source, name="script.py"):
    "The command that runs `source`, in the working directory."
    Path(name).write_text(textwrap.dedent(source))
    return [sys.executable, name]


def run_script(source, **environ):
    done = subprocess.run(script(source), capture_output=True, text=True, env=os.environ | environ)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
