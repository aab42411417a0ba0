"""The workers run what the notebook would: its modules as it has them, and its changes to installed code."""

import importlib
import select

from helpers import *

EXTENSION = """
from fastai.basics import *
DIVISOR, OPTIONS, config = 2, {"gain": 1}, SimpleNamespace(gain=1)

@patch
def _backward(self: Learner): (self.loss_grad / DIVISOR * OPTIONS["gain"] * config.gain).backward()
"""


@pytest.fixture
def module(monkeypatch):
    "Writes and imports a module of the user's, or an installed one."
    names = []

    def write(name, source, installed=False):
        folder = Path("site-packages" if installed else ".").resolve()
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder)
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        del sys.modules[name]


def test_a_setting_in_a_module_is_each_cores_own_and_comes_back(cores, module):
    source = """
        import functools, threading, torch.nn.functional as F
        SCALE, LOCK = 1.0, threading.Lock()

        class Loss:
            power = 1
            def __call__(self, pred, y):
                with LOCK:
                    return SCALE * one() * F.cross_entropy(pred, y) * self.power

        @functools.cache
        def one(): return 1
    """
    settings = module("settings", source)

    def halve(cb):
        import settings

        settings.SCALE *= 0.5

    def make(cores):
        settings.SCALE, settings.Loss.power = 0.4, 2
        return learner(cores, loss_func=settings.Loss(), opt_func=SGD, lr=0.5, cbs=Callback(after_epoch=halve))

    both(cores, "fit", 2, make=make)
    assert settings.SCALE == 0.1


@pytest.mark.parametrize("edit", ["def value(x=2): return x * 100", "def value(:"])
def test_a_module_that_was_edited_runs_as_it_was_until_it_is_reloaded(cores, module, edit):
    edited, learn = module("edited", "def value(x=1): return x"), learner(cores)
    Path("edited.py").write_text(edit)
    assert learn.xla_run(lambda learn, value=edited.value: (value(), edited.value()), num_cores=cores) == (1, 1)
    Path("edited.py").write_text("def value():\n    return 'reloaded'")
    importlib.reload(edited)
    assert learn.xla_run(lambda learn: edited.value(), num_cores=cores) == "reloaded"


def test_a_compiled_class_in_a_package_outside_site_packages(cores, module, monkeypatch):
    "Such as Kornia's `Tensor`, in a folder on `sys.path`. It names the package as its module."
    monkeypatch.setattr(select.epoll, "__module__", select.epoll.__module__)
    package = module("package", "from select import epoll\nepoll.__module__ = __name__")
    module("binary", "from package import epoll", installed=True)
    assert learner(cores).xla_run(lambda learn: package.epoll is select.epoll, num_cores=cores)


def test_an_extensions_patch_and_settings_apply_until_they_are_undone(cores, module, monkeypatch):
    def make(cores):
        return learner(cores, opt_func=SGD, lr=0.5)

    with monkeypatch.context() as undo:
        undo.setattr(Learner, "_backward", Learner._backward)
        undo.setattr(Learner, "_orig__backward", Learner._backward, raising=False)
        extension = module("extension", EXTENSION, installed=True)
        both(cores, "fit", 1, make=make)
        extension.DIVISOR, extension.OPTIONS["gain"], extension.config.gain = 4, 3, 0.5
        both(cores, "fit", 1, make=make)
    both(cores, "fit", 1, make=make)


def test_a_patch_that_a_users_module_made_is_undone(cores, module, monkeypatch):
    with monkeypatch.context() as undo:
        undo.setattr(nn.Tanh, "forward", nn.Tanh.forward)
        mine = module("mine", "from torch import nn\nnn.Tanh.forward = lambda self, x: 7\nNAME = 'mine'")

        def observe(learn):
            return mine.NAME, float(nn.Tanh()(torch.zeros(())))

        assert learner(cores).xla_run(observe, num_cores=cores) == ("mine", 7)
    assert learner(cores).xla_run(observe, num_cores=cores) == ("mine", 0)


def test_patches_of_torch_apply_until_they_are_undone(cores, monkeypatch):
    def observe(learn):
        x = torch.tensor([-1.0, 2.0])
        found = nn.Tanh()(x), nn.ReLU()(x), nn.Softsign()(x), torch.sinh(x), x.cosh(), nn.Sigmoid()(x)
        return [t.tolist() for t in found], nn.Module.dump_patches

    learn, tanh, sinh = learner(cores), nn.Tanh.forward, torch.sinh
    with monkeypatch.context() as undo:
        undo.setattr(nn.Tanh, "forward", functools.wraps(tanh)(lambda self, x: 2 * tanh(self, x)))
        undo.setattr(F, "relu", F.elu)
        undo.setattr(F, "softsign", partial(lambda x, by: x * by, by=3))
        undo.setattr(torch, "sinh", lambda x: sinh(x) + 1)
        undo.setattr(Tensor, "cosh", lambda x: x, raising=False)
        undo.setattr(nn.Sigmoid, "forward", nn.Identity.forward)
        undo.setattr(nn.Module, "dump_patches", True)
        assert learn.xla_run(observe, num_cores=cores) == (patched := observe(learn))
    assert learn.xla_run(observe, num_cores=cores) == observe(learn) != patched


def test_a_patch_that_cannot_be_sent_is_refused_by_name(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: lock and x)
    with pytest.raises(pickle.PicklingError, match="Tanh.forward → lock"):
        learner().xla_fit(1)


@full
def test_a_global_that_cannot_be_sent_is_refused_by_name(cores, module):
    settings = module("settings", "LOCK = None")
    settings.LOCK = threading.Lock()
    with pytest.raises(XLAWorkerError, match="`settings.LOCK` .a lock. cannot be sent"):
        learner(cores).xla_run(lambda learn: settings.LOCK, num_cores=cores)
