"""When a patch or a new release changes code that the library repeats, fastai's own runs, and the report says so."""

import fastai.optimizer
from helpers import *

from fastai_xla.adapters import fingerprints


def _backward(self):
    (self.loss_grad / 2).backward()


def _step(self):
    self.opt.step()
    self.opt.step()


def _do_grad_opt(self):
    (self.loss_grad * 3).backward()
    self.opt.step()
    self.opt.zero_grad()


def _do_one_batch(self):
    self.xb = (1 - self.xb[0],)
    self._orig__do_one_batch()


def _set_device(self, b):
    return b[0] * 2, b[1]


def all_batches(self):
    self.n_iter = len(self.dl)
    for i, (x, y) in enumerate(self.dl):
        self.one_batch(i, (x.flip(1), y))


def _call_one(self, event_name):
    for cb in self.cbs.sorted("order"):
        for _ in range(1 + (event_name == "before_step")):
            cb(event_name)


def before_step(self):
    self.model[0].weight.grad.mul_(0.25)


def after_loss(self):
    self.learn.loss_grad = self.loss_grad * find_bs(self.yb) / 10


def after_batch(self):
    self._orig_after_batch()
    self.lrs += [0.0] * self.training


def step(self, closure=None):
    self.set_hyper("lr", 0.03)
    self._orig_step()


def accumulate(self, learn):
    self.total, self.count = self.total + learn.to_detach(learn.y.sum()), 1


PATCHES = [
    *((Learner, f) for f in (_backward, _step, _do_grad_opt, _do_one_batch, _set_device, all_batches, _call_one)),
    (GradientClip, before_step),
    (GradientAccumulation, after_loss),
    (Recorder, after_batch),
    (Optimizer, step),
    (AvgMetric, accumulate),
]


@pytest.mark.parametrize("owner, function", PATCHES, ids=lambda value: value.__name__)
@full
def test_a_patch(cores, owner, function, monkeypatch):
    name = function.__name__
    monkeypatch.setattr(owner, f"_orig_{name}", getattr(owner, name), raising=False)
    monkeypatch.setattr(owner, name, function)

    def make(cores):
        learn = learner(cores, cbs=[GradientClip(), GradientAccumulation(2 * BS)], opt_func=SGD)
        learn.dls.valid.bs = 35
        return learn

    report = both(cores, "fit", 1, 0.1, make=make).xla_report()
    if owner is not AvgMetric:  # a metric is no part of the step
        assert f"`{owner.__name__}.{name}` is not the one that fastai_xla knows" in " ".join(report.traced_because)
        assert report.replayed <= report.steps - 6


@on(1)
def test_a_stage_that_a_release_changes(cores):
    "It has fastai's name and module, and only its source tells."

    def sgd_step(p, lr, **kwargs):
        p.data.add_(p.grad.data.sign(), alpha=-lr / 10)

    def fit(learn):
        before, fastai.optimizer.sgd_step.__code__ = fastai.optimizer.sgd_step.__code__, sgd_step.__code__
        try:
            learn.fit(1)
        finally:
            fastai.optimizer.sgd_step.__code__ = before

    plain, learn = learner(opt_func=SGD), learner(opt_func=SGD)
    fit(plain)
    learn.xla_run(fit, num_cores=cores)
    assert_same_training(learn, plain)
    assert learn.xla_report().traced_because == ["`sgd_step` is not the one that fastai_xla knows, and runs as it is"]


def test_the_installed_fastai_is_known():
    import fastai.text.all

    def find(name):
        owner, _, method = name.partition(".")
        found = getattr(fastai.optimizer if owner == "_BaseOptimizer" else fastai.text.all, owner)
        if owner == "combine_scheds":
            return found([1.0], [noop])
        return getattr(found, method) if method else found

    assert [name for name in fingerprints.KNOWN if not fingerprints.is_known(find(name))] == []
