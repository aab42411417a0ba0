"""Replay gives the traced result, and steps whose Python matters are traced."""

import time

from helpers import *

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


class Counting(Module):
    def __init__(self):
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * (1 if self.calls < 9 else 0.5)


class Warming(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad * (self.train_iter > 5)


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, out: out * 0.5)
    return layer


def from_closure():
    calls = []
    return Lambda(lambda x: calls.append(1) or x * (1 if len(calls) < 9 else 0.5))


PYTHON_MATTERS = {
    "hook": (hooked, "hook"),
    "random": (lambda: Lambda(lambda x: x * (0.5 if random.random() < 0.1 else 1)), "generator|random"),
    "numpy": (lambda: Lambda(lambda x: x * (0.5 if np.random.rand() < 0.1 else 1)), "generator"),
    "torch": (lambda: Lambda(lambda x: x + torch.rand(16).to(x.device)), "generator"),
    "attribute": (Counting, r"state in `model.*calls"),
    "closure": (from_closure, r"state in `model.*calls"),
    "read": (lambda: Lambda(lambda x: x * 2 if x.mean() > 0 else x), "value on the host"),
    "clock": (lambda: Lambda(lambda x: x * (time.time() > 0)), "calls `time`"),
}


@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize(
    "name", ["hook", "random", "attribute", "read", *in_full("numpy", "torch", "closure", "clock")]
)
def test_a_model_whose_python_matters_is_traced(cores, name):
    layer, reason = PYTHON_MATTERS[name]
    report = replayed_and_traced(cores, lambda: learner(cores, lambda: mlp(layer()), LONG)).xla_report()
    assert re.search(reason, " ".join(report.traced_because)), report
    assert report.replayed == 0 or name == "attribute"  # which does not count in validation


def test_a_callback_on_an_inner_event_is_traced(cores):
    learn = replayed_and_traced(cores, lambda: learner(cores, dls=LONG, cbs=Warming()))
    assert learn.xla_report().traced_because == ["the callback `Warming.after_loss` runs at every step"]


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


@on(1)
def test_weights_are_updated_in_place(cores):
    "The old weights' memory goes to the new ones, so a graph's input cannot be read after the step."

    def donated(learn):
        import torch_xla

        graphs = learn._xla_step.replica.graphs
        run, taken = graphs.run_graph, []
        graphs.run_graph = lambda key, inputs: taken.append(list(inputs)) or run(key, inputs)
        try:
            learn.fit(1)
        finally:
            graphs.run_graph = run
        old = [t for t in taken[5] if t.shape == (16, 64)]  # the weights, and Adam's two averages
        return [t.shape for t in old], [torch_xla._XLAC._unsafe_buffer_pointer(t) for t in old]

    with pytest.raises(XLAWorkerError, match="(?i)donated|deleted"):
        learner(dls=LONG).xla_run(donated, num_cores=cores)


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


@on(1)
@pytest.mark.parametrize("case, each_step", [("replayed", 0), ("traced", 1), ("large outputs", 1)])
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
        learn.fit(1)
        return waits(learn, 32) - waits(learn, 16)

    def wide():
        return nn.Sequential(mlp(), Lambda(lambda x: x.repeat(1, 7000)))

    learn = learner(model=wide if case == "large outputs" else mlp, metrics=None)
    assert learn.xla_run(added_by_16_steps, num_cores=cores, replay=case != "traced") == 16 * each_step
