"""What the tests of `XLAResume` share."""

from helpers import *

from fastai_xla.checkpoints import folder

RUN = Path("models/run")


class StopAt(Callback):
    "Makes the time run out once these `(epoch, steps)` are done, in fits of `n_epoch` epochs."

    run_valid = False

    def __init__(self, epoch=None, steps=None, n_epoch=None):
        self.place = epoch, steps
        self.of = n_epoch

    def after_loss(self):
        if (self.epoch, self.iter + 1) == self.place and self.of in (None, self.n_epoch):
            # An assignment would make this a callback that changes training, and so a part of the experiment.
            vars(self.learn._xla_call.keeper._votes).update(deadline=-1e9)


def noisy():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))


def halves(model):
    return [params(model[0]), params(model[1:])]


def position(path=RUN):
    return tuple(vars(folder.newest([path])[0].manifest.position).values())


def files(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def assert_same_run(learn, whole, atol=1e-6):
    assert_same_training(learn, whole, atol)
    assert_close(learn.opt.state_dict()["state"], whole.opt.state_dict()["state"], rtol=0, atol=atol)


def failure(learn, cores, *args, **kwargs):
    "The error of a fit, caught on the cores so that the workers stay warm."

    def fit(learn):
        try:
            learn.fit_one_cycle(*args, **kwargs)
        except (ValueError, OSError) as error:
            return str(error)

    return learn.xla_run(fit, num_cores=cores)
