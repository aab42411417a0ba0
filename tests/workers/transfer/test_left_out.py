"""What PyTorch leaves out of its pickles reaches the workers, and comes back."""

from helpers import *
from torch.utils.hooks import RemovableHandle


def masked(grad):
    return grad * (torch.arange(64, device=grad.device) % 2)


def halve_gradient(p):
    p.grad.mul_(0.5)


def fit_twice(cores, make):
    "Returns plain fastai's learner, and the other."
    plain, learn = make(1), make(cores)
    for each, fit in ((plain, plain.fit), (learn, partial(learn.xla_fit, num_cores=cores))):
        set_seed(0)
        fit(1, 0.1)
        each.between()
        fit(1, 0.1)
    assert_same_training(learn, plain)
    return plain, learn


@on(1, 2)
def test_hooks_on_weights(cores):
    def make(cores):
        learn = learner(cores, opt_func=SGD)
        learn.calls = calls = []
        learn.model[0].weight.register_hook(lambda grad: calls.append(1) or masked(grad))
        learn.between = learn.model[2].weight.register_post_accumulate_grad_hook(halve_gradient).remove
        return learn

    plain, learn = fit_twice(cores, make)
    assert learn.calls == plain.calls == [1] * 12
    assert ("sees one core's share" in str(learn.xla_report())) == (cores > 1)


@on(1)
def test_a_hook_that_one_fit_leaves_to_the_next(cores):
    class Masking(Callback):
        def after_fit(self):
            self.model[0].weight.register_hook(masked)

    def make(cores):
        (learn := learner(cores, opt_func=SGD, cbs=Masking)).between = noop
        return learn

    fit_twice(cores, make)


class Anchored(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.count, self.anchor, self.lock = 0, self.param_groups[0]["params"][0].detach().clone(), threading.Lock()

    def step(self, closure=None):
        super().step()
        self.count += 1
        weight = self.param_groups[0]["params"][0].data
        weight.lerp_(self.anchor.lerp_(weight, 0.5), 1 / (1 + self.count))


def shrink(opt, args, kwargs):
    opt.param_groups[0]["params"][1].data.mul_(0.9)


@pytest.mark.parametrize("made_in_the_notebook", [True, False])
def test_an_optimizers_own_attributes_and_hooks(cores, made_in_the_notebook):
    def make(cores):
        learn = learner(cores, opt_func=partial(OptimWrapper, opt=Anchored))
        if made_in_the_notebook:
            learn.create_opt()
        learn.between = lambda: learn.opt.opt.register_step_post_hook(shrink)
        return learn

    plain, learn = fit_twice(cores, make)
    assert learn.opt.opt.count == plain.opt.opt.count == 12
    assert_close(learn.opt.opt.anchor, plain.opt.opt.anchor, **WEIGHTS)


class Wrapper(torch.optim.Optimizer):
    "As the Lookaheads that people copy, it has too short a `__getstate__` for its own pickle to load."

    def __init__(self, params, lr):
        self.inner = torch.optim.SGD(params, lr, momentum=0.9)
        self.defaults, self.count = self.inner.defaults, 0
        self.state = {p: dict(slow=p.detach().clone()) for group in self.param_groups for p in group["params"]}

    def __getstate__(self):
        return dict(state=self.state, inner=self.inner)

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for p, state in self.state.items() if self.count % 5 == 0 else ():
            p.data.copy_(state["slow"].lerp_(p.data, 0.5))


@pytest.mark.parametrize("made_in_the_notebook", [True, False])
def test_an_optimizer_that_wraps_another(cores, made_in_the_notebook):
    def make(cores):
        (learn := learner(cores, opt_func=partial(OptimWrapper, opt=Wrapper))).between = noop
        if made_in_the_notebook:
            learn.create_opt()
        return learn

    plain, learn = fit_twice(cores, make)
    assert learn.opt.opt.count == 12
    assert_close(list(learn.opt.opt.inner.state.values()), list(plain.opt.opt.inner.state.values()), **WEIGHTS)


@on(1, 2)
def test_a_step_hook_runs_as_often_as_in_the_notebook(cores, monkeypatch):
    "The first `SGD` that a process makes adds the hooks to `SGD.step`, so from then on a subclass runs them twice."
    step = torch.optim.SGD.step
    for times in (1, 2, 1):
        monkeypatch.setattr(torch.optim.SGD, "step", step.__wrapped__ if hasattr(step, "hooked") else step)
        if times == 2:
            torch.optim.SGD(mlp().parameters())
        learn = learner(cores, opt_func=partial(OptimWrapper, opt=Anchored))
        learn.create_opt()
        learn.calls = calls = []
        learn.opt.opt.register_step_post_hook(lambda *args, calls=calls: calls.append(1))
        learn.xla_fit(1, num_cores=cores)
        assert len(calls) == 6 * times
        calls.clear()
        learn.fit(1)
        assert len(calls) == len(learn.dls.train) * times


def add_hooks(model):
    for _ in range(8):
        model[0].register_forward_hook(lambda layer, args, out: out * 1.05)


class Hooking(Callback):
    def before_fit(self):
        add_hooks(self.model)


@on(1, 2)
def test_new_hooks_do_not_take_the_places_of_those_from_another_process(cores):
    "PyTorch files a hook under a number that its process counts up."
    plain, learn = learner(cbs=Hooking), learner(cores, cbs=Hooking)
    # From here on, each side's next hook would get the number of the other side's last.
    RemovableHandle.next_id = learn.xla_run(lambda learn: RemovableHandle.next_id, num_cores=cores)
    for each, fit in ((learn, partial(learn.xla_fit, num_cores=cores)), (plain, plain.fit)):
        set_seed(0)
        for _ in range(2):
            add_hooks(each.model)
            fit(1)
    assert len(learn.model[0]._forward_hooks) == len(plain.model[0]._forward_hooks) == 32
    assert_same_training(learn, plain)


def test_a_hook_that_cannot_be_sent_is_refused():
    learn, lock = learner(), threading.Lock()
    learn.model[0].weight.register_hook(lambda grad: lock and grad)
    with pytest.raises(pickle.PicklingError, match="the hooks on the weights.* → lock"):
        learn.xla_fit(1)


def test_a_hook_for_all_modules_gives_a_warning(cores):
    with nn.modules.module.register_module_forward_hook(lambda *args: None), pytest.warns(match="Hooks for all"):
        learner(cores).xla_fit(1, num_cores=cores)
