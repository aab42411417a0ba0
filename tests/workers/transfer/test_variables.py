"""An assignment on a core to a global, a `nonlocal` or a class attribute does what it does in plain fastai."""

import threading

from helpers import *

# As a cell's code, whose globals are in no module that a worker could import.
CELL = """
import itertools, torch.nn.functional as F
from fastai.callback.core import Callback

LAST, SCALE, GONE, TICKETS = -1, 1.0, 0, itertools.count()

def loss(pred, y):
    return SCALE * Settings.scale * F.cross_entropy(pred, y)

class Settings:
    scale, gone = 1.0, 0

class Assign(Callback):
    steps = 0

    def after_step(self):
        global SCALE, LOSS
        SCALE, LOSS = SCALE * 0.9, self.loss.detach()
        type(self).steps += 1

    def after_epoch(self):
        global LAST, GONE
        LAST, Settings.scale, Settings.added = self.epoch, Settings.scale * 2, [next(TICKETS)]
        loss.epochs = getattr(loss, "epochs", 0) + 1
        if not self.epoch:
            del GONE, Settings.gone
"""


@on(2, "2 spmd", full=["2 processes"])
def test_a_cells_globals_and_class_attributes(cores):
    def make(cores):
        cells.append(cell := {"__name__": "__main__"})
        exec(compile(CELL, "cell", "exec"), cell)
        return learner(cores, loss_func=cell["loss"], opt_func=SGD, lr=0.3, cbs=cell["Assign"]())

    def state(cell):
        names = "LAST", "SCALE", "GONE"
        own = {name: value for name, value in vars(cell["Settings"]).items() if name[0] != "_"}
        return [*map(cell.get, names), own, cell["Assign"].steps, cell["loss"].epochs, next(cell["TICKETS"])]

    cells = []
    both(cores, "fit", 2, make=make)
    assert state(cells[1]) == state(cells[0]) == [1, pytest.approx(0.9**12), None, dict(scale=4, added=[1]), 12, 2, 2]
    assert_close(cells[1]["LOSS"], cells[0]["LOSS"], **WEIGHTS)


@on(2, "2 spmd")
def test_a_nonlocal_is_shared_by_the_callback_the_loss_the_data_and_the_notebook(cores):
    def make(cores):
        scale = 1.0

        def halve(cb):
            nonlocal scale, late
            scale, late = scale / 2, cb.epoch

        late = None
        del late
        readers.append(lambda: (scale, late))  # noqa: F821
        data = dict(after_batch=lambda b: (b[0] * scale, b[1]))
        loss = lambda pred, y: scale * F.cross_entropy(pred, y)  # noqa: E731
        return learner(cores, dls=data, loss_func=loss, opt_func=SGD, lr=0.3, cbs=Callback(after_epoch=halve))

    readers = []
    both(cores, "fit", 2, make=make)
    assert readers[0]() == readers[1]() == (0.25, 1)


@on("2 chosen")
def test_an_attribute_of_an_installed_class(cores, monkeypatch):
    def count(cb):
        Recorder.epochs_seen += 1
        if hasattr(cb.model, "is_new"):
            del type(cb.model).is_new

    monkeypatch.setattr(Recorder, "epochs_seen", 10, raising=False)
    nn.Sequential.is_new, learn = True, learner(cores, cbs=Callback(after_epoch=count))
    for expected in (12, 14):
        learn.xla_fit(2, num_cores=cores)
        assert Recorder.epochs_seen == expected and not hasattr(nn.Sequential, "is_new")


EPOCHS, KEPT, HANDLE = 0, None, None


def count_epochs(cb):
    global EPOCHS
    if cb.epoch == 2:
        raise ValueError("no room")
    EPOCHS += 1


def test_a_modules_global_is_as_the_last_finished_epoch_left_it(cores):
    global EPOCHS
    EPOCHS = 10
    with pytest.raises(XLAWorkerError, match="no room"):
        learner(cores).xla_fit(4, cbs=Callback(after_train=count_epochs), num_cores=cores)
    assert EPOCHS == 12


def test_a_global_that_cannot_come_back_is_named_and_the_others_do(cores, capsys):
    def assign(learn):
        global KEPT, HANDLE
        KEPT, HANDLE = learn.model, threading.Lock()

    (learn := learner(cores)).xla_run(assign, num_cores=cores)
    assert KEPT is learn.model and HANDLE is None
    assert "The global `HANDLE` cannot be pickled" in "".join(capsys.readouterr())
