"""Replay gives the traced result and plain fastai's, whatever the step's Python does."""

from helpers import *
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

LONG = dict(train=12 * BS, valid=300)


def replayed_and_traced(cores, make, fit=lambda learn, **options: learn.xla_fit_one_cycle(2, 1e-2, **options)):
    "Train twice, and require the same result. Returns the learner that was allowed to replay."
    traced = make()
    fit(traced, num_cores=cores, replay=False)
    assert traced.xla_report().replayed == 0
    learn = make()
    fit(learn, num_cores=cores)
    assert_same_training(learn, traced, atol=1e-6)
    return learn


def usual():
    return nn.Sequential(nn.Flatten(), mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)))


def frozen(learn):
    learn.splitter = lambda model: [params(model[1][0]), params(model[1][1:])]
    learn.freeze()


USUAL = {
    "plain": noop,
    "frozen": frozen,
    "bf16": Learner.to_bf16,
    "clip and accumulate": lambda learn: learn.add_cbs([GradientClip(0.1), GradientAccumulation(2 * BS)]),
    "mixup": lambda learn: learn.add_cb(MixUp()),
    "cutmix": lambda learn: learn.add_cb(CutMix()),
    "trackers": lambda learn: learn.add_cbs([SaveModelCallback(), EarlyStoppingCallback(), TerminateOnNaNCallback()]),
}


def check_usual(cores, change, **options):
    def make():
        x, y = digits()
        change(learn := learner(cores, usual, LONG | dict(data=(x.view(-1, 1, 8, 8), y))))
        return learn

    report = replayed_and_traced(
        cores, make, lambda learn, **kw: learn.xla_fit_one_cycle(2, **kw, **options)
    ).xla_report()
    assert report.replayed > 0.6 * report.steps and not report.traced_because, report


@pytest.mark.parametrize(
    "name", ["frozen", "bf16", "clip and accumulate", "mixup", *in_full("plain", "cutmix", "trackers")]
)
def test_the_usual_learner_is_replayed(cores, name):
    check_usual(cores, USUAL[name])


@on(1, full=[8])
def test_on_one_core_with_weights_updated_in_place_and_on_eight(cores):
    check_usual(cores, USUAL["clip and accumulate"], sync_bn=True)


# Python that matters


class Counting(Module):
    def __init__(self):
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * 1.5 if self.calls < 9 else x.sin()


class Carrying(Module):
    "Adds its last mean, as a recurrent layer carries its state."

    def __init__(self):
        self.last = torch.zeros(1)

    def forward(self, x):
        out = x + self.last
        self.last = x.detach()[0] * 0 + self.last * 0.5 + 0.1
        return out


class Reversal(torch.autograd.Function):
    "Its backward pass is Python, and depends on a number that changes."

    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 if len(ctx.calls) < 15 else -1), None


def hooked():
    layer, calls = nn.Identity(), []
    layer.register_forward_hook(lambda module, inputs, out: counted(module, calls) * out)
    return layer


def counted(module, calls):
    "A number that changes at every training step."
    calls += [1] * module.training
    return 1 + len(calls) / 50


class Stateful(Module):
    def __init__(self, fn):
        self.fn, self.calls = fn, []

    def forward(self, x):
        return self.fn(x, counted(self, self.calls), self.calls)


def late(fn):
    "A layer that is `fn` from its tenth step on."
    return lambda: Stateful(lambda x, number, calls: x if len(calls) < 10 else fn(x, calls))


def hook_gradient(x, calls):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * len(calls))
    return x


def caught(x, calls):
    try:
        return x.view(-1, 7)
    except RuntimeError:
        return x * 2


class ReadingItsCount(Module):
    def __init__(self):
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return x / float(self.count.add_(0.1) + 1) if self.training else x


PYTHON_MATTERS = {  # the layer, and why it is traced if it is
    "attribute": (Counting, None),
    "hook": (hooked, None),
    "carried state": (Carrying, None),
    "number": (lambda: Stateful(lambda x, number, calls: (x / number).add(x, alpha=number)), None),
    "exponent": (lambda: Stateful(lambda x, number, calls: ((x * x + 1) ** number).mul_(0.5)), None),
    "number as a tensor": (lambda: Stateful(lambda x, n, calls: x * torch.tensor([n], device=x.device)), None),
    "empty tensor": (lambda: Lambda(lambda x: torch.cat([torch.tensor([], device=x.device), x])), None),
    "empty CPU tensor": (lambda: Lambda(lambda x: torch.cat([torch.empty(0), x])), None),
    "leaf": (lambda: Lambda(lambda x: x + torch.ones_like(x).requires_grad_()), None),
    "CPU tensor": (lambda: Stateful(lambda x, n, calls: x.roll(1, 1)[:, torch.arange(16).roll(len(calls))]), None),
    "array": (late(lambda x, calls: x[:, np.roll(np.arange(16), len(calls))]), None),
    "variable": (late(lambda x, calls: x * torch.autograd.Variable(x)), None),
    "read": (lambda: Lambda(lambda x: x * 2 if x.abs().mean() > 0 else x), None),
    "read of its state": (ReadingItsCount, None),
    "shape": (lambda: Stateful(lambda x, n, calls: x.roll(len(calls), 1)), "changes each time it reaches `roll` at"),
    "function": (late(lambda x, calls: Reversal.apply(x, calls)), None),
    "gradient hook": (late(hook_gradient), "`register_hook` is given a function at"),
    "vmap": (late(lambda x, calls: torch.vmap(torch.sin)(x)), "`vmap` runs at"),
    "exception": (late(caught), "`view` raises an exception at"),
}


@pytest.mark.filterwarnings("ignore:Every step waits", "ignore:The step keeps recompiling")
@pytest.mark.parametrize("name", PYTHON_MATTERS)
def test_a_model_whose_python_matters(cores, name):
    layer, reason = PYTHON_MATTERS[name]

    def make(cores):
        return learner(cores, lambda: mlp(layer()), dict(train=(8 if reason else 16) * BS, valid=8), opt_func=SGD)

    learn = both(cores, "fit", 2, 0.1, make=make)
    report, layer = learn.xla_report(), learn.model[1]
    if reason:
        assert f"{reason} {__file__}:" in report.traced_because[0]
    else:
        assert report.replayed >= report.steps - 6 and not report.traced_because, report
    if isinstance(layer, Stateful):  # its Python has run once a step
        assert len(layer.calls) == len(learn.recorder.lrs)


DRAWS = {
    "a branch": lambda x: x.sin() if random.random() < 0.3 else x,
    "a number": lambda x: x * np.random.uniform(0.5, 1),
    "a CPU tensor": lambda x: x + torch.rand(16).to(x.device),
}


@on(2, full=[1, "2 processes"])
@pytest.mark.parametrize("name", DRAWS)
@full
def test_a_model_that_draws_on_the_host(cores, name):
    "Each core draws its own numbers, so the traced run is the one to compare with."
    learn = replayed_and_traced(cores, lambda: learner(cores, lambda: mlp(Lambda(DRAWS[name])), LONG))
    assert learn.xla_report().replayed >= 24


@on(1)
def test_a_number_that_varies_beside_half_precision(cores):
    class Mixing(Callback):
        run_valid, seen = False, None

        def after_pred(self):
            a, b, n = self.x.bfloat16() + 1, self.x.flip(1).bfloat16() + 1, 1 + self.iter / 8
            calls = dict.fromkeys(["mul", "div", "add", "sub", "pow", "clamp_min", "clamp_max"], ((n,), {}))
            calls |= dict(lerp=((b, n - 1), {}), addcmul=((b, b), dict(value=n)), addcdiv=((b, b), dict(value=n)))
            self.seen = [getattr(a, name)(*args, **kwargs) for name, (args, kwargs) in calls.items()]
            self.seen += [getattr(a.clone(), name + "_")(*args, **kwargs) for name, (args, kwargs) in calls.items()]

    theirs, ours = made = Mixing(), Mixing()
    each = iter(made)
    report = both(cores, "fit", 2, make=lambda cores: learner(cores, cbs=next(each))).xla_report()
    assert_close(ours.seen, theirs.seen)
    assert report.replayed >= report.steps - 6, report


def test_a_tensor_that_is_kept_for_a_later_backward_pass(cores):
    class Decay(Callback):
        run_valid = False

        def after_loss(self):
            self.penalty = self.model[0].weight.square().sum()

        def before_step(self):
            self.penalty.backward()

    both(cores, "fit", 1, make=partial(learner, cbs=Decay))


@pytest.mark.parametrize("source", [lambda x: x.detach().sigmoid(), lambda x: torch.arange(16.0).to(x.device)])
def test_a_tensor_made_out_of_sight_at_every_step(cores, source):
    def layer(x):
        return x * torch.Tensor(source(x))

    report = both(cores, "fit", 1, make=lambda cores: learner(cores, lambda: mlp(Lambda(layer)))).xla_report()
    assert "where replay cannot see" in report.traced_because[0]


def test_every_reason_to_trace_is_named(cores):
    def layer(x):
        x = torch.vmap(torch.sin)(x)
        return x + torch.special.bessel_j0(x.detach())

    with pytest.warns(UserWarning, match="bessel"):
        (learn := learner(cores, lambda: mlp(Lambda(layer)))).xla_fit(1, num_cores=cores)
    function, fallback = learn.xla_report().traced_because
    assert "`x = torch.vmap(torch.sin)(x)`" in function and "`aten::special_bessel_j0`" in fallback


def assert_reasons(learn, *sources):
    "The report has one reason for each of these pieces of code."
    found = learn.xla_report().traced_because
    assert len(found) == len(sources), found
    for source in sources:
        assert any(source in reason.partition(f" at {__file__}:")[2] for reason in found), (source, found)


@on(1)
@pytest.mark.filterwarnings("ignore:The step keeps recompiling")
@pytest.mark.parametrize("first", [[], ["torch.vmap", "register_hook"]])
def test_reasons_behind_the_first_are_named(cores, first):
    def layer(x, number, calls):
        if first:
            x = hook_gradient(torch.vmap(torch.sin)(x), calls)
        x = x.roll(len(calls), 1) * number
        part = x[:, : len(calls) % 16 + 1]
        return x + part.reshape(len(x), part.shape[1]).mean(1, keepdim=True)

    learn = both(cores, "fit", 1, make=lambda cores: learner(cores, lambda: mlp(Stateful(layer))))
    assert_reasons(learn, *first, "x.roll", "part = x[")


@on(1)
def test_what_a_step_leaves_behind_is_named_at_its_line(cores):
    class Untidy(Callback):
        run_valid = False

        def after_loss(self):
            weight, bias = self.model[0].parameters()
            self.row = weight.detach()[0]
            self.size = weight.square().sum()
            self.state = self.pred.detach() * 2
            self.part = self.state[:2]
            bias.requires_grad_(not bias.requires_grad)

    learn = both(cores, "fit", 1, make=partial(learner, cbs=Untidy))
    assert_reasons(learn, "self.row =", "self.size =", "self.part =", "bias.requires_grad_")


@on(1, 2)
def test_a_step_that_asks_for_the_gradient_of_its_batch(cores):
    class Saliency(Callback):
        run_valid, order = False, CastToTensor.order + 1

        def before_fit(self):
            self.seen = []

        def before_batch(self):
            self.x.requires_grad_()

        def after_batch(self):
            assert self.x.requires_grad
            self.seen.append(self.x.grad[:2].clone())

    ours, theirs = Saliency(), Saliency()
    learner(dls=LONG, cbs=theirs).fit(2)
    (learn := learner(cores, dls=LONG, cbs=ours)).xla_fit(2, num_cores=cores)
    assert_close([t / cores for t in ours.seen], theirs.seen, rtol=1e-3, atol=1e-6)
    assert learn.xla_report().replayed >= learn.xla_report().steps - 4


@on(1, 2)
@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize("event", ["after_batch", "after_loss", *in_full("after_backward", "after_step")])
def test_reading_the_loss_costs_one_read_and_not_the_replay(cores, event):
    def keeping():
        cb = Callback(**{event: lambda cb: cb.seen.append(cb.loss.item())})
        cb.seen, cb.run_valid = [], False
        return cb

    ours, theirs = keeping(), keeping()
    learner(dls=LONG).fit(2, cbs=theirs)
    learner(cores, dls=LONG).xla_fit(2, cbs=(quiet := Counts()), num_cores=cores)
    (learn := learner(cores, dls=LONG)).xla_fit(2, cbs=[ours, seen := Counts()], num_cores=cores)
    report = learn.xla_report()
    assert report.replayed >= report.steps - 3
    has_break = cores > 1 and event in ("after_backward", "after_step")  # the second graph fills its own bundles
    assert 12 * cores <= seen.passes[1].reads <= 12 * cores + quiet.passes[1].reads + cores * has_break
    if cores == 1 or event != "after_loss":  # there each core still has the loss of its own items
        assert ours.seen == pytest.approx(theirs.seen, abs=1e-5)


FROM_THE_BATCH = {  # each changes `t`, which follows from the batch, and says whether the host can know the result
    "a number that varies": (lambda cb, t: t.mul_(1 + cb.train_iter / 7), True),
    "through a view": (lambda cb, t: t[:, :3].add_(1.5), True),
    "with the prediction": (lambda cb, t: t[:, :10].add_(cb.pred.detach()), False),
    "as an `out`": (lambda cb, t: torch.tanh(cb.pred.detach()[:, :1].expand(-1, 64), out=t), False),
}


@on(1)
@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize("event", ["after_loss", "after_batch"])
@pytest.mark.parametrize("name", FROM_THE_BATCH)
def test_a_rare_read_sees_what_a_replayed_step_did_to_its_batch(cores, name, event):
    change, host_knows = FROM_THE_BATCH[name]

    def prepare(cb):
        cb.t = cb.x * 2
        change(cb, cb.t)

    def look(cb):
        if cb.train_iter % 5 == 4:
            cb.seen.append(cb.t.tolist())

    ours, theirs = (Callback(after_pred=prepare, **{event: look}) for _ in range(2))
    for cb in (ours, theirs):
        cb.seen, cb.run_valid = [], False
    learner(dls=LONG).fit(2, cbs=theirs)
    (learn := learner(dls=LONG)).xla_fit(2, cbs=ours, num_cores=cores)
    report = learn.xla_report()
    torch.testing.assert_close(tensor(ours.seen), tensor(theirs.seen), atol=1e-4, rtol=1e-5)
    assert len(ours.seen) >= 4 and report.replayed >= 0.7 * report.steps and bool(report.reads) != host_knows


class Switch(Callback):
    "Makes one `change` before step `at`."

    run_valid = False

    def __init__(self, change, at):
        self.change, self.at = change, at

    def before_batch(self):
        if self.train_iter == self.at:
            CHANGES[self.change](self.learn)


class Configured(Module):
    def __init__(self):
        self.settings = {"scale": 1.5, "bent": False}

    def forward(self, x):
        return (x.tanh() if self.settings["bent"] else x) * self.settings["scale"]


class WeightAverage(Callback):
    run_valid = False

    def before_fit(self):
        self.mean = deepcopy(self.model[0].weight).detach()

    def after_batch(self):
        self.mean.lerp_(self.model[0].weight.detach(), 1 / (self.train_iter + 1))

    def after_fit(self):
        self.model[0].weight.data.copy_(self.mean)


class Penalty(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.pred.square().mean() * self.pct_train


CHANGES = {
    "scale": lambda learn: learn.model[1].settings.update(scale=0.5),
    "branch": lambda learn: learn.model[1].settings.update(bent=True),
    "freeze": lambda learn: learn.model[0].bias.requires_grad_(False),
    "weights": lambda learn: learn.model[0].weight.data.mul_(0.5),
    "loss": lambda learn: setattr(learn, "loss_func", LabelSmoothingCrossEntropy()),
    "state": lambda learn: learn.opt.clear_state(),
    "other bias": lambda learn: setattr(learn.model[-1], "bias", nn.Parameter(learn.model[-1].bias.detach() * 2)),
    "layer": lambda learn: learn.model.insert(2, nn.Softsign()),
}
LAYERS = [nn.Identity, Carrying, hooked]
CALLBACKS = [WeightAverage, Penalty, partial(GradientClip, 0.1), partial(GradientAccumulation, 2 * BS)]
OPTIMIZERS = [partial(SGD, mom=0.9), partial(Adam, eps=1e-3), partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-3)]


@on(1, 2, full=["2 processes"])
@settings(max_examples=8, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck)
@given(
    model=st.sampled_from([mlp, wide]),
    layer=st.sampled_from(LAYERS),
    cbs=st.lists(st.sampled_from(CALLBACKS), unique=True, max_size=2),
    opt=st.sampled_from(OPTIMIZERS),
    change=st.sampled_from(sorted(CHANGES)),
    at=st.integers(3, 25),
)
@full
def test_any_learner_with_a_change_at_any_step(cores, model, layer, cbs, opt, change, at):
    def make(cores):
        callbacks = [*(cb() for cb in cbs), Switch(change, at)]
        return learner(
            cores, lambda: model(Configured(), layer()), dict(train=16 * BS, valid=8), opt_func=opt, cbs=callbacks
        )

    assert both(cores, "fit_one_cycle", 2, make=make).xla_report().replayed >= 16


@on(1)
def test_a_fake_tensor_that_awaits_collection_does_no_harm(cores):
    "A compiler's fake tensors claim to be on the device, and have no buffer."

    def fit(learn):
        from torch._subclasses import FakeTensorMode

        fake = FakeTensorMode().from_tensor(learn.model[0].weight.detach())
        assert fake.device.type == "xla"
        learn.fit(1)

    plain, learn = learner(), learner()
    plain.fit(1)
    learn.xla_run(fit, num_cores=cores)
    assert_same_training(learn, plain)


@on(1)
def test_what_a_callback_changes_between_epochs_takes_effect(cores):
    class Scale(Module):
        def __init__(self):
            self.by = 1.5

        def forward(self, x):
            return x * self.by

    class Change(Callback):
        def after_epoch(self):
            self.model[1].by += 1
            self.model[0].weight.data.mul_(0.5)
            self.model[0].bias.requires_grad_(self.epoch != 0)

    make = partial(learner, model=lambda: mlp(Scale()), dls=LONG)
    assert both(cores, "fit", 3, make=lambda n: make(n, cbs=Change())).xla_report().replayed > 40


@on(1)
def test_a_copy_of_the_weights_survives_their_update_in_place(cores):
    class Average(Callback):
        def before_fit(self):
            self.first, self.twin = self.model[0].weight.detach().clone(), deepcopy(self.model)

        def before_epoch(self):
            self.twin.load_state_dict(self.model.state_dict())
            self.alias = torch.empty_like(self.first).copy_(self.model[0].weight.detach())

    ours, theirs = Average(), Average()
    learner(dls=LONG).fit(2, cbs=theirs)
    learn = learner(dls=LONG)
    learn.xla_fit(2, cbs=ours, num_cores=cores)
    assert learn.xla_report().replayed
    assert_close(*((cb.first, cb.alias, cb.twin.state_dict()) for cb in (ours, theirs)), **WEIGHTS)


@on(1, "2 processes")
def test_weights_are_updated_in_place(cores):
    "The new weights, and Adam's two averages, are at the addresses of the old."

    def addresses(learn):
        import torch_xla

        found = []

        def of_first_layer(tensors):
            torch_xla.core.xla_model.wait_device_ops()
            return sorted(torch_xla._XLAC._unsafe_buffer_pointer(t) for t in tensors if t.shape == (80, 64))

        def around(inputs, run):
            before, outputs = of_first_layer(inputs), run()
            found.extend([(before, of_first_layer(outputs))] if before else [])
            return outputs

        fit_around_graphs(learn, around)
        return found

    learn = learner(cores, wide, dict(train=4 * BS))
    learn.dls.train.bs = 8
    found = learn.xla_run(addresses, num_cores=cores)
    assert len(found) == 16 // cores and all(len(before) == 3 and after == before for before, after in found)


@on(1)
def test_each_large_tensor_is_updated_in_its_own_memory(cores):
    "In another's, which XLA would as soon give it, the two would have to be copied."

    def moved(learn):
        import torch_xla

        runner, found = learn._xla_step.replayer._runner, []

        def addresses(graph, tape):
            torch_xla.core.xla_model.wait_device_ops()
            values = runner.live.values({slot: tape.inputs[slot] for slot in graph.loose if slot in graph.outputs})
            return [torch_xla._XLAC._unsafe_buffer_pointer(t) for t in values.values()]

        def run(graph, tape, *args, stock=runner.run):
            before = addresses(graph, tape)
            stock(graph, tape, *args)
            found.extend(old != new for old, new in zip(before, addresses(graph, tape), strict=True))

        runner.run = run
        learn.fit(1)
        return found

    def model():
        return nn.Sequential(nn.Linear(64, 256), *(nn.Linear(256, 256) for _ in range(3)), nn.Linear(256, 10))

    assert learner(cores, model, dict(train=2 * BS)).xla_run(moved, num_cores=cores) == [False] * 2 * 4 * 3


@on(1)
def test_each_batch_shape_has_its_graph(cores):
    def widths(batch):
        return batch[0][:, : 8 * (1 + int(batch[1][0]) % 3)], batch[1]

    def make(cores):
        pool = nn.Sequential(Lambda(lambda x: F.pad(x, (0, 64 - x.shape[1]))), mlp())
        return learner(cores, lambda: pool, dict(train=50 * BS, after_batch=widths))

    def seeded(cores):
        set_seed(0)
        return make(cores)

    report = both(cores, "fit", 1, make=seeded).xla_report()
    assert sum(c.phase == "training" for c in report.compiles) <= 4 and report.replayed >= 42


@on(1)
def test_without_the_private_calls_steps_are_traced(cores):
    def fit_without(learn):
        import torch_xla

        hidden = vars(torch_xla._XLAC).pop("_run_cached_graph")
        try:
            learn.fit(1)
        finally:
            torch_xla._XLAC._run_cached_graph = hidden

    plain = learner()
    plain.fit(1)
    learn = learner()
    learn.xla_run(fit_without, num_cores=cores)
    assert_same_training(learn, plain)
    assert learn.xla_report().traced_because == ["this torch_xla lacks the calls that replay needs"]


class KeepsPrediction(Callback):
    def after_batch(self):
        self.shape = self.pred.shape


@on(1)
@pytest.mark.parametrize("case, each_step", [("replayed", 0), ("traced", 1), ("large outputs", 1), ("unread", 0)])
@full
def test_the_host_works_ahead_of_the_device(cores, case, each_step):
    "A traced step waits for the last one only once it is traced. A replayed one does not, unless it needs much memory."

    def waits(learn, steps):
        from fastai_xla.backend import private

        wait, seen = private.wait, []
        learn.dls = loaders(train=steps * BS, valid=1)
        private.wait = lambda device: seen.append(1) or wait(device)
        try:
            learn.fit(1)
        finally:
            private.wait = wait
        return len(seen)

    def added_by_16_steps(learn):
        waits(learn, 8)
        return waits(learn, 32) - waits(learn, 16)

    def repeating():
        return nn.Sequential(mlp(), Lambda(lambda x: x[:, None].expand(-1, 7000, -1).flatten(1)))

    learn = learner(model=repeating if case in ("large outputs", "unread") else mlp, metrics=None)
    learn.add_cbs([KeepsPrediction()] * (case == "large outputs"))
    assert learn.xla_run(added_by_16_steps, num_cores=cores, replay=case != "traced") == 16 * each_step
