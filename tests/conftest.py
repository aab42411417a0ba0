"""Tests name the layouts that they run on with `@on(...)`, and are ordered so that they share warm workers."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import process_layout
import pytest
import torch

from fastai_xla.all import xla_release
from fastai_xla.options import Options
from fastai_xla.workers import pool

matplotlib.use("Agg")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # the same for scripts and workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
# transformers imports torch_xla, which in 2.8 would start a pool of processes that looks like workers left behind.
os.environ["TORCH_WARM_POOL"] = "0"
os.environ["STARTED_BY"] = str(os.getpid())
FOLDERS = sorted({path.parent for path in Path(__file__).parent.rglob("test_*.py")})
sys.path += map(str, FOLDERS)  # for tests that import another folder's, when that is not collected
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, FOLDERS))  # for scripts that import `helpers` or a test
# XLA:CPU compiles a small model ten times faster when it does not optimize.
os.environ.setdefault("XLA_FLAGS", " ".join(Path(__file__).with_name("quick_compile.flags").read_text().split()))
LAYOUTS = {"1": 1, "2": 2, "8": 8, "2 processes": 2, "8 processes": 8, "2 spmd": 2, "8 spmd": 8, "2 chosen": 2}
THREADS = pool.LAUNCHER


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`, which CI has no time for")


def pytest_pycollect_makeitem(collector, name, obj):
    "fastai's star import brings fastcore's `test_eq` and its kin, which are not tests."
    return [] if getattr(obj, "__module__", "").startswith(("fastcore", "fastai.")) else None


def pytest_generate_tests(metafunc):
    if "cores" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        always, extra = (marker.args, marker.kwargs.get("full", ())) if marker else ([2], ())
        layouts = [*map(str, always), *(pytest.param(str(layout), marks=pytest.mark.full) for layout in extra)]
        metafunc.parametrize("cores", layouts, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def layout(item):
        return getattr(getattr(item, "callspec", None), "params", {}).get("cores", "")

    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if not find_spec("libtpu"):
        for item in (item for item in items if item.get_closest_marker("libtpu")):
            item.add_marker(pytest.mark.skip("libtpu, the TPU's compiler, is not installed"))
    items.sort(key=lambda item: ["", *LAYOUTS].index(layout(item)))


@pytest.fixture
def cores(request, monkeypatch, tmp_path_factory):
    """The `num_cores` to pass. The replicas are threads of one process, as XLA:CPU has them, or processes.

    The layout also decides the engine of a call that leaves `spmd` open, unless it is `chosen`.
    """

    def with_engine(*args, **kwargs):
        options = Options(*args, **kwargs)
        return replace(options, spmd="spmd" in request.param) if options.spmd is None and not options.shard else options

    if "chosen" not in request.param:
        monkeypatch.setattr("fastai_xla.learner.Options", with_engine)
    launcher = process_layout.LAUNCHER if "processes" in request.param else THREADS
    if launcher != pool.LAUNCHER:
        xla_release()
        pool.LAUNCHER = launcher
    monkeypatch.setenv(process_layout.STORE, str(tmp_path_factory.getbasetemp() / "collectives-"))
    return LAYOUTS[request.param]


@pytest.fixture
def chosen(cores, monkeypatch):
    "As `cores`, but the library chooses the engine. The layout only says which warm workers the test expects to use."
    monkeypatch.setattr("fastai_xla.learner.Options", Options)
    return cores


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    "The folder in which XLA leaves each partitioned program."
    folder = tmp_path_factory.mktemp("programs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder} --xla_dump_hlo_as_text")
        yield folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


LOAD_WITHOUT_XLA = """
import sys
sys.modules["torch_xla"] = sys.modules["fastai_xla"] = sys.modules["_XLAC"] = None  # importing them now fails
import torch
from fastai.learner import load_learner

learn, (inputs, wanted) = load_learner("export.pkl"), torch.load("batch.pt", weights_only=False)
learn.model.eval()
getattr(learn.model, "reset", int)()
torch.testing.assert_close(learn.model(*inputs), wanted)
"""


@pytest.fixture
def exports():
    "Checks that a learner's export gives the same outputs where neither torch_xla nor this library can be imported."

    def check(learn, model=None):
        model, inputs = model or learn.model, learn.dls.valid.one_batch()[: learn.dls.n_inp]
        learn.export(Path("export.pkl").resolve())
        getattr(model.eval(), "reset", int)()
        torch.save((inputs, model(*inputs)), "batch.pt")
        subprocess.run([sys.executable, "-W", "ignore", "-c", LOAD_WITHOUT_XLA], check=True)

    return check
