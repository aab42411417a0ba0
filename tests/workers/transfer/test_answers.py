"""A large answer replaces the learner's weights and state as it arrives. One that does not load loses only itself."""

import pickle
import tracemalloc

from helpers import *
from torch.multiprocessing.reductions import StorageWeakRef
from tqdm import tqdm

from fastai_xla.workers.transfer import answers


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(answers, "LARGE", 0)


@pytest.fixture(params=[0, answers.LARGE], ids=["large", "small"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(answers, "LARGE", request.param)


@pytest.fixture
def after_each_answer(monkeypatch):
    "Functions to call in the notebook."
    looks, receive = [], answers.Answers.receive

    def looking(self, answer):
        receive(self, answer)
        for look in looks:
            look()

    monkeypatch.setattr(answers.Answers, "receive", looking)
    return looks


def wide():
    return mlp(nn.Linear(16, 2**14), nn.Linear(2**14, 16))


def assert_same_state(learn, plain):
    assert_close(learn.opt.state_dict()["state"], plain.opt.state_dict()["state"], **WEIGHTS)


@pytest.mark.parametrize("opt_func", [Adam, partial(OptimWrapper, opt=torch.optim.Adam)], ids=["fastai", "torch"])
def test_the_notebook_holds_one_copy_between_answers(cores, opt_func, all_large, after_each_answer):
    plain, learn = (learner(n, wide, opt_func=opt_func, lr=1e-4, dls=dict(shuffle=False)) for n in (1, cores))
    for each in (plain, learn):
        each.fit(1)
        each.model.load_state_dict(plain.model.state_dict())
    learn.opt.load_state_dict(deepcopy(plain.opt.state_dict()))
    weight, states = learn.model[1].weight, getattr(learn.opt, "opt", learn.opt).state
    old = [StorageWeakRef(t.untyped_storage()) for t in states[weight].values() if isinstance(t, Tensor) and t.ndim]
    del states
    seen, expected = [], []
    plain.fit(2, cbs=Callback(after_epoch=lambda cb: expected.append(cb.model[1].weight.detach().clone())))

    def look():
        buffers = [t.size for t in tracemalloc.take_snapshot().traces if t.size >= weight.nbytes]
        seen.append((weight.detach().clone(), buffers, [ref.expired() for ref in old]))

    after_each_answer.append(look)
    tracemalloc.start()  # it sees the buffers that arrive, and not PyTorch's own
    try:
        learn.xla_fit(2, num_cores=cores)
    finally:
        tracemalloc.stop()
    assert_close([value for value, *_ in seen], [*expected, expected[-1]], **WEIGHTS)
    assert [rest for _, *rest in seen] == [[[], [True, True]]] * 3
    assert_same_training(learn, plain)
    assert_same_state(learn, plain)


def test_a_change_that_a_later_epoch_undoes(cores, all_large):
    def edit(cb):
        cb.model[1].weight.data.mul_((2, 0.5, 1)[cb.epoch])

    def make(cores):
        learn = learner(cores, lambda: mlp(nn.Linear(16, 16).requires_grad_(False)))
        return learn.add_cb(Callback(after_train=edit))

    assert torch.equal(both(cores, "fit", 3, make=make).model[1].weight, make(1).model[1].weight)


def test_a_failure_keeps_the_last_large_answer(cores, all_large):
    plain, learn = learner(), learner(cores)
    plain.fit(2)
    with pytest.raises(XLAWorkerError, match="ZeroDivisionError"):
        learn.xla_fit(3, cbs=Callback(after_train=lambda cb: 1 / (cb.epoch - 2)), num_cores=cores)
    assert_same_training(learn, plain)
    assert_same_state(learn, plain)


class Awkward(Exception):
    "Pickles, and does not load."

    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


def test_a_result_that_does_not_load_keeps_the_training(cores, any_size):
    plain, learn = learner(), learner(cores)
    plain.fit(2)
    with pytest.raises(pickle.UnpicklingError, match=r"cannot load .*Awkward.*'why'.*last epoch"):
        learn.xla_run(lambda learn: learn.fit(2) or Awkward("a", "b"), num_cores=cores)
    assert_same_training(learn, plain)
    assert_same_state(learn, plain)


def test_the_weights_come_back_though_no_answer_loads(cores, any_size):
    plain, learn = learner(), learner(cores)
    plain.fit(3)
    with pytest.raises(pickle.UnpicklingError, match="has its trained weights"):
        learn.xla_fit(3, cbs=Callback(before_fit=lambda cb: vars(cb).update(kept=Awkward("a", "b"))), num_cores=cores)
    assert_same_weights(learn, plain)


def test_a_callback_with_a_tqdm_bar(cores):
    class Bar(Callback):
        def before_train(self):
            self.counter = tqdm(total=len(self.dl), file=io.StringIO())

        def after_step(self):
            self.counter.update()

        def after_train(self):
            self.counter.close()

    assert both(cores, "fit", 2, make=partial(learner, cbs=Bar)).cbs[-1].counter.n == 6


def test_an_epochs_answer_that_does_not_load_is_passed_over(cores, any_size):
    class Passing(Callback):
        def before_epoch(self):
            self.kept = Awkward("a", "b") if self.epoch == 1 else None

    both(cores, "fit", 3, make=lambda cores: learner(cores, cbs=Passing()))
