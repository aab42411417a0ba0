"""The same training and the same numbers as plain fastai, and the learner back whole."""

from helpers import *

EVERY_LAYOUT = on(1, 2, 8, "2 processes", full=["8 processes"])


@EVERY_LAYOUT
def test_two_calls_in_a_row_train_as_plain_fastai(cores):
    def make(cores):
        return learner(cores, dls=dict(valid=699), metrics=[accuracy, F1Score(average="macro")])

    plain = make(1)
    plain.fit_one_cycle(2, 1e-2)
    curves = plain.recorder.lrs, plain.recorder.hps
    plain.fit(1)

    learn = make(cores)
    params = list(learn.model.parameters())
    learn.xla_fit_one_cycle(2, 1e-2, num_cores=cores)
    assert (learn.recorder.lrs, learn.recorder.hps) == curves and len(curves[0]) == 12
    learn.xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)

    assert all(a is b and a.is_cpu for a, b in zip(params, learn.model.parameters(), strict=True))
    assert_close(learn.opt.state_dict(), plain.opt.state_dict(), **WEIGHTS)
    assert learn.dls.train.get_idxs() == plain.dls.train.get_idxs() and learn.dls.train.bs == BS // cores
    assert list(map(type, learn.cbs)) == list(map(type, plain.cbs)) and type(learn) is Learner
    assert_close(tensor(learn.recorder.values[-1][1:]), tensor(learn.validate()), rtol=1e-6, atol=1e-6)


@EVERY_LAYOUT
@pytest.mark.parametrize("items", [699, 5])
def test_validation_counts_every_item_once(cores, items):
    def largest_error(pred, target):  # a function's values are averaged over the loader's batches
        return (pred.softmax(1)[:, 1] - target).abs().max()

    x, y = digits()
    metrics = [accuracy, RocAucBinary(), F1Score(), Dice(), largest_error]
    learn = learner(cores, partial(mlp, outputs=2), dict(valid=items, data=(x, y % 2)), metrics=metrics)
    assert_close(tensor(learn.xla_validate(num_cores=cores)), tensor(learn.validate()), rtol=1e-6, atol=1e-6)
    assert_close(learn.xla_get_preds(num_cores=cores), learn.get_preds())


def test_training_on_the_cpu_before_and_between_calls(cores):
    xla_release()  # the workers start from a process that has run a backward pass
    plain, learn = learner(), learner()
    for each in (plain, learn):
        set_seed(1)
        each.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        each.fit(1)
    plain.fit(1)
    plain.fit(1)
    learn.dls.train.bs //= cores
    learn.xla_fit(1, num_cores=cores)
    learn.dls.train.bs *= cores
    learn.fit(1)
    assert_same_training(learn, plain)


@on(2, full=[8])
def test_the_schedule_runs_at_its_own_speed(cores):
    "A doubled `TrainEvalCallback` reaches the schedule's end half way, and fastai then clamps it silently."

    def fit(learn):
        learn.fit_one_cycle(2, 1e-2)
        return [type(cb).__name__ for cb in learn.cbs], learn.train_iter, learn.pct_train

    learn = learner(cores)
    for _ in range(2):
        names, steps, done = learn.xla_run(fit, num_cores=cores)
        assert len(names) == len(set(names)) and steps == 12 and done == pytest.approx(1)
        assert np.argmax(learn.recorder.lrs) == 3 and len(set(learn.recorder.lrs)) == 12


@on(2, full=[8])
def test_each_core_takes_len_steps(cores):
    class Steps(Callback):
        def before_train(self):
            self.seen = []

        def after_batch(self):
            if self.training:
                self.seen.append([self.iter, self.n_iter, len(self.dl), len(self.y)])

    def fit(learn):
        import torch_xla.core.xla_model as xm

        learn.fit(1, cbs=(steps := Steps()))
        return xm.mesh_reduce("steps", steps.seen, list)

    learn = learner(cores, dls=dict(train=7 * BS - 1))
    assert learn.xla_run(fit, num_cores=cores) == [[[i, 6, 6, BS // cores] for i in range(6)]] * cores


def test_a_loader_that_outruns_its_len_is_an_error(cores):
    class Overlong(DataLoader):
        def __iter__(self):
            yield from super().__iter__()
            yield self.do_batch([self.do_item(i) for i in range(self.bs)])

    with pytest.raises(XLAWorkerError, match="`len` of this Overlong is 12, but it yields more"):
        learner(cores, dls=dict(dl_type=Overlong)).xla_fit(1, num_cores=cores)


@on(1, 2, full=[8])
@pytest.mark.parametrize("replay", [True, False])
def test_one_graph_a_step_and_few_reads_and_no_late_compile(cores, replay):
    "The graph has the all-reduce in it, or there would be two a step."
    learn = learner(cores, dls=dict(train=50 * BS))
    learn.xla_fit_one_cycle(3, cbs=(seen := Counts()), num_cores=cores, replay=replay)
    assert [epoch.compiles for epoch in seen.epochs[1:]] == [0, 0]
    assert [train.graphs for train in seen.passes[1:]] == [50 * cores] * 2
    assert [train.reads for train in seen.passes[1:]] == [reads_in_a_pass(50, cores, replay)] * 2
    assert len(learn.recorder.losses) == 150


CLASSES = torch.arange(1.0, 11)
LOSSES = {
    "weighted": lambda: nn.CrossEntropyLoss(CLASSES.clone()),
    "ignored": lambda: nn.CrossEntropyLoss(ignore_index=3),
    "sum": lambda: nn.CrossEntropyLoss(reduction="sum"),
    "smoothed": lambda: LabelSmoothingCrossEntropy(weight=CLASSES.clone()),
    "in a function": lambda: lambda p, y: F.cross_entropy(p, y, CLASSES.to(p.device), label_smoothing=0.1),
    "two terms": lambda: (
        lambda p, y: F.nll_loss(p.log_softmax(1), y.where(y < 4, -100)) + F.cross_entropy(p, y, ignore_index=7)
    ),
    "mostly ignored": lambda: lambda p, y: F.cross_entropy(p, y.where((y == 0) | (y == 5), -100)),
    "targets from the model": lambda: lambda p, y: F.cross_entropy(p, y.where(p.argmax(1) != y, -100)),
}


@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_that_are_not_a_plain_mean(cores, loss):
    def make(cores):
        learn = learner(cores, loss_func=LOSSES[loss](), opt_func=SGD)
        learn.dls.valid.bs = 70
        return learn

    report = both(cores, "fit", 1, make=make).xla_report()
    assert report.replayed == 5 and bool(report.reads) == (loss == "targets from the model")


def test_a_loss_that_only_some_cores_compute_is_noted(cores):
    learn = learner(cores, loss_func=lambda p, y: F.cross_entropy(p, y) if rank() else p.square().mean())
    learn.xla_fit(1, num_cores=cores)
    (note,) = learn.xla_report().notes
    assert note.startswith(f"Only some cores compute the loss at {__file__}") and len(learn.recorder.lrs) == 6


def test_a_batch_with_no_target_is_explained(cores):
    x, y = digits()
    y[216:232] = -100
    learn = learner(cores, dls=dict(data=(x, y)))
    with pytest.warns(UserWarning, match="NaN because every target of some batch is ignored"):
        assert math.isnan(learn.xla_validate(num_cores=cores)[0]) and math.isnan(learn.validate()[0])


def test_a_callbacks_own_backward_pass_is_averaged(cores):
    class Again(Callback):
        def after_backward(self):
            self.loss_func(self.model(self.x.flip(1)), self.y).backward()

    both(cores, "fit", 1, make=partial(learner, cbs=Again))


@on(2, "2 processes")
def test_a_layer_that_only_one_core_uses(cores):
    class Rare(Module):
        def __init__(self, rows):
            self.body, self.extra, self.rows = mlp(), nn.Parameter(torch.zeros(10)), rows

        def forward(self, x):
            if not self.training:
                return self.body(x)
            if self.rows:  # on the CPU, the rows that core 1 gets
                return self.body(x) + self.extra * (torch.arange(len(x)) >= self.rows)[:, None]
            return self.body(x) + self.extra if rank() else self.body(x)

    both(cores, "fit", 1, make=lambda cores: learner(cores, partial(Rare, BS // 2 if cores == 1 else 0)))


@on(1, full=[8])
def test_the_banner_and_the_table_appear_once(cores, capsys):
    (learn := learner(cores)).xla_fit(2, num_cores=cores)
    out = capsys.readouterr().out
    assert out.startswith(f"Running on {cores} XLA:CPU") and "global batch size 32" in out.splitlines()[0]
    assert out.count("train_loss") == 1 and re.findall(r"(\d) +\d\.\d{6} +\d\.\d{6}", out) == ["0", "1"]
    learn.xla_validate(num_cores=cores)
    assert re.match(rf"Running on {cores} XLA:CPU \w+ \(no TPU in use\)\n", capsys.readouterr().out)


@on(2, "2 processes")
def test_run_returns_core_0s_result_and_shows_what_cores_print(cores, capsys):
    def greet(learn, word, *, mark):
        print(f"{word} from {rank()}{mark}")
        print("the same everywhere")
        print("to stderr", file=sys.stderr)
        return rank(), learn.model[0].weight * 2

    learn = learner(cores)
    first, doubled = learn.xla_run(greet, "hello", mark="!", num_cores=cores)
    out, err = capsys.readouterr()
    assert first == 0 and torch.equal(doubled, learn.model[0].weight * 2)
    assert all(out.count(text) == 1 for text in ("hello from 0!", "hello from 1!", "the same everywhere"))
    assert "to stderr" in err


@full
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_start_methods(start_method, cores):
    xla_release()
    both(cores, "fit", 1, options=dict(start_method=start_method))
    mapped = {Path(m.path) for pid in descendants() for m in psutil.Process(pid).memory_maps()}
    semaphores = mapped & set(Path("/dev/shm").glob("sem.*"))
    xla_release()
    assert semaphores and not any(path.exists() for path in semaphores)


def assert_refused(learn, error, match, **options):
    before, cbs = deepcopy(learn.model.state_dict()), list(learn.cbs)
    with pytest.raises(error, match=match):
        learn.xla_fit(1, **options)
    assert_close(learn.model.state_dict(), before, rtol=0, atol=0)
    assert list(learn.cbs) == cbs and learn.opt is None


def test_bad_calls_are_refused_and_change_nothing(monkeypatch):
    assert_refused(learner(), ValueError, "200 items, and one global batch needs 256", num_cores=8)
    assert_refused(learner(), ValueError, "at least 1", num_cores=0)
    assert_refused(learner(), ValueError, "start_method", start_method="thread")
    assert_refused(learner(), TypeError, "master_cbs", master_cbs=[print])
    learn = learner()
    learn.model[0].rows = (i for i in range(3))
    assert_refused(learn, pickle.PicklingError, r"learn\.model.*rows` \(a generator\)")

    from fastai_xla import install
    from fastai_xla.tpu import hardware

    xla_release()
    versions = install.versions()
    monkeypatch.setattr(install, "versions", lambda: versions | {"torch_xla": None})
    assert_refused(learner(), RuntimeError, r"(?s)torch_xla is not installed.*pip install torch==")
    monkeypatch.setattr(install, "versions", lambda: versions | {"torch_xla": "2.7.0"})
    assert_refused(learner(), RuntimeError, r"(?s)torch_xla 2.7.0 needs torch 2.7.*pip install")
    monkeypatch.setattr(hardware, "hardware", lambda: hardware.Hardware("TPU", "TPU v5e-8", 8, 1))
    assert_refused(learner(), ValueError, "has 8 cores", num_cores=4)


class FixedStatistics(Callback):
    def before_train(self):
        self.model[1].eval()


@on(1, 2)
@pytest.mark.parametrize("affine", [True, False])
def test_gradients_pass_through_a_batchnorm_in_eval_mode(cores, affine):
    def model():
        norms = nn.BatchNorm1d(16, affine=affine), nn.BatchNorm2d(4, affine=affine)
        for norm in norms:
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
        return mlp(nn.Sequential(norms[0], nn.Unflatten(1, (4, 2, 2)), norms[1], nn.Flatten()))

    report = both(cores, "fit", 2, make=lambda n: learner(n, model, cbs=FixedStatistics())).xla_report()
    assert not report.traced_because and not report.fallbacks
