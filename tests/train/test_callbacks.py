"""fastai's callbacks and the user's: one decision on all cores, and one writer."""

from fastai.callback.tensorboard import TensorBoardCallback
from helpers import *
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LAYOUTS = on(2, "2 processes", full=[8])


def with_cbs(make_cbs, **kwargs):
    return lambda cores: learner(cores, cbs=make_cbs(), path=f"on-{cores}", **kwargs)


@LAYOUTS
def test_trackers(cores, capsys):
    "The loss falls in every epoch, so told to look for a rise they cut the rate, stop, and return to the first."

    def trackers():
        rising = dict(comp=np.greater)
        return [
            SaveModelCallback(**rising),
            ReduceLROnPlateau(**rising, patience=1),
            EarlyStoppingCallback(**rising, patience=2),
        ]

    learn = both(cores, "fit", 9, make=with_cbs(trackers))
    assert len(learn.recorder.values) == 3 and len(set(learn.recorder.lrs)) == 2
    assert learn.save_model.best == pytest.approx(learn.recorder.values[0][1]) == learn.validate()[0]
    assert capsys.readouterr().out.count("early stopping") == 2  # once for plain fastai
    assert os.listdir(f"on-{cores}/models") == ["model.pth"]
    assert_close(*(torch.load(f"on-{n}/models/model.pth") for n in (cores, 1)), **WEIGHTS)


@LAYOUTS
def test_a_nan_on_one_core_stops_all(cores):
    x, y = digits()
    x[5 * BS - 1] = math.nan  # the last core's, in the fifth step
    plain, learn = (learner(n, dls=dict(data=(x, y), shuffle=False), cbs=TerminateOnNaNCallback()) for n in (1, cores))
    plain.fit(2)
    learn.xla_fit(2, num_cores=cores)
    assert learn.recorder.lrs == plain.recorder.lrs and len(learn.recorder.lrs) <= 5


@LAYOUTS
def test_loggers_write_once(cores):
    class LineLogger(Callback):
        def after_epoch(self):
            with open("lines", "a") as file:
                file.write(f"{self.epoch}\n")

    learn = learner(cores, cbs=[CSVLogger(), LineLogger()])
    learn.xla_fit(2, num_cores=cores)
    log = learn.csv_logger.read_log()
    assert log.valid_loss.tolist() == pytest.approx([row[1] for row in learn.recorder.values])
    assert Path("lines").read_text() == "0\n1\n"


def test_tensorboard(cores):
    learn = learner(cores)
    learn.xla_fit(1, cbs=TensorBoardCallback("board", log_preds=False), num_cores=cores)
    assert len(Path("board").ls()) == 1
    events = EventAccumulator("board").Reload()
    assert [e.value for e in events.Scalars("train_loss")][:6] == pytest.approx(
        [float(x) for x in learn.recorder.losses]
    )
    assert len(events.Scalars("accuracy")) == 1 and events.Graph()


@LAYOUTS
def test_master_cbs_run_on_core_0_and_all_follow(cores):
    class Boss(Callback):
        def before_epoch(self):
            Path(f"ran-on-{rank()}").touch()
            self.opt.set_hyper("lr", 0.01 / (self.epoch + 1))
            self.epochs = self.epoch + 1
            if self.epoch == 2:
                raise CancelFitException

    learn, boss = learner(cores), Boss()
    learn.xla_fit(5, master_cbs=[boss, SaveModelCallback(comp=np.greater)], num_cores=cores)
    assert [p.name for p in Path().glob("ran-*")] == ["ran-on-0"] and boss.epochs == 3 and len(learn.cbs) == 4

    class Twin(Boss):
        def before_epoch(self):
            self.opt.set_hyper("lr", 0.01 / (self.epoch + 1))
            if self.epoch == 2:
                raise CancelFitException

    plain = learner()
    plain.fit(5, cbs=[Twin(), SaveModelCallback(comp=np.greater)])
    assert_same_training(learn, plain)


STEP_CALLBACKS = {
    "clip": lambda: GradientClip(0.1),
    "accumulation": lambda: GradientAccumulation(3 * BS - 5),
    "accumulation and clip": lambda: [GradientAccumulation(2 * BS), GradientClip(0.1)],
    "short epoch": lambda: ShortEpochCallback(0.5, short_valid=False),
}


@pytest.mark.parametrize("name", STEP_CALLBACKS)
def test_callbacks_on_the_step(cores, name):
    learn = both(
        cores, "fit_one_cycle", 2, make=with_cbs(STEP_CALLBACKS[name], dls=dict(train=14 * BS), opt_func=SGD, lr=1)
    )
    assert learn.xla_report().replayed and not learn.xla_report().traced_because


def test_short_validation(cores):
    learn = learner(cores, dls=dict(valid=699))
    learn.xla_fit(1, cbs=ShortEpochCallback(0.25), num_cores=cores)
    assert len(learn.recorder.lrs) == 2 and learn.xla_report().steps < 12


def test_train_metrics(cores):
    def make(cores):
        learn = learner(cores, metrics=[accuracy, F1Score(average="macro"), lambda p, t: p.max()])
        learn.recorder.train_metrics, learn.dls.valid.bs = True, 8
        return learn

    assert len(both(cores, "fit", 2, make=make).recorder.values[0]) == 8


def test_a_callback_sees_averaged_gradients_and_its_state_comes_back(cores):
    class Norms(Callback):
        def __init__(self):
            self.norms, self.by_epoch = [], {}

        def before_step(self):
            self.norms.append(self.model[0].weight.grad.norm().item())

        def after_backward(self):
            self.last = self.model[0].bias.grad.clone()

        def after_epoch(self):
            self.by_epoch[self.epoch] = float(self.smooth_loss)

    ours, theirs = Norms(), Norms()
    norms = ours.norms
    learner().fit(2, cbs=theirs)
    learner(cores).xla_fit(2, cbs=ours, num_cores=cores)
    assert ours.norms is norms and ours.learn is None
    assert_close((norms, ours.by_epoch, ours.last), (theirs.norms, theirs.by_epoch, theirs.last), **WEIGHTS)


CANCELS = [
    ("before_batch", CancelBatchException),
    ("after_loss", CancelBatchException),
    ("before_backward", CancelBackwardException),
    ("before_step", CancelStepException),
    ("after_batch", CancelTrainException),
    ("after_pred", CancelEpochException),
    ("after_backward", CancelFitException),
    ("before_validate", CancelValidException),
    ("after_epoch", CancelFitException),
]


@on(2, "2 processes")
@pytest.mark.parametrize("event, cancel", CANCELS)
def test_a_cancel_on_one_core_is_followed_by_all(cores, event, cancel):
    def fit(learn, is_me):
        def maybe_cancel(cb):
            if is_me() and cb.train_iter in (2, 6):
                raise cancel

        learn.fit(2, cbs=type("Cancel", (Callback,), {"run_valid": False, event: maybe_cancel})())

    plain = learner()
    fit(plain, lambda: True)
    learn = learner(cores)
    learn.xla_run(fit, lambda: rank() == 1, num_cores=cores)
    assert_same_training(learn, plain)


@on(2, "2 processes")
def test_a_cancel_on_one_core_in_validation(cores):
    class Stop(Callback):
        run_train = False

        def after_batch(self):
            if rank() == 1 and self.iter == 9:
                raise CancelFitException

    learn = learner(cores, dls=dict(valid=699))
    learn.xla_fit(3, cbs=Stop(), num_cores=cores)
    assert len(learn.recorder.lrs) == 6


def normalized():
    return nn.Sequential(nn.Linear(64, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 10))


@LAYOUTS
def test_sync_bn_is_batchnorm_at_the_global_batch(cores):
    both(cores, "fit", 2, make=partial(learner, model=normalized), options=dict(sync_bn=True))


@on(1)
def test_batchnorm_on_one_core_is_pytorchs(cores):
    both(cores, "fit", 2, make=partial(learner, model=normalized))


@LAYOUTS
def test_without_sync_bn_the_last_metric_is_the_returned_models(cores):
    learn = learner(cores, normalized, dict(valid=699))
    learn.xla_fit(2, num_cores=cores)
    assert_close(tensor(learn.recorder.values[-1][1:]), tensor(learn.validate()), rtol=1e-6, atol=1e-6)
    assert learn.model[1].num_batches_tracked == 12


def test_bn_freeze(cores):
    def make(cores):
        learn = learner(
            cores, normalized, cbs=BnFreeze(), splitter=lambda m: [params(m[:2]), params(m[2:])], train_bn=False
        )
        learn.freeze()
        return learn

    assert not both(cores, "fit", 1, make=make).model[1].running_mean.any()


@pytest.mark.parametrize("method", ["to_bf16", "to_fp16"])
def test_mixed_precision(cores, method, capsys):
    class Seen(nn.Identity):
        def forward(self, x):
            self.dtype = x.dtype
            return x

    plain = learner(dls=dict(valid=699))
    plain.fit(2)
    learn = getattr(learner(cores, lambda: nn.Sequential(*mlp(), Seen()), dict(valid=699)), method)()
    learn.xla_fit(2, num_cores=cores)
    assert learn.model[-1].dtype == torch.bfloat16 and {p.dtype for p in learn.model.parameters()} == {torch.float32}
    right = learn.recorder.values[-1][2] * 699
    assert right == pytest.approx(round(right), abs=1e-3) and right > 257  # bfloat16 cannot count past 256
    assert list(learn.recorder.values[-1][:2]) == pytest.approx(list(plain.recorder.values[-1][:2]), rel=2**-7)
    assert capsys.readouterr().out.count("gives bfloat16") == (method == "to_fp16")
    assert learn.xla_report().replayed and not learn.xla_report().traced_because


@pytest.mark.parametrize("mix", [MixUp, CutMix])
def test_mixing_is_fastais(cores, mix):
    "Each input is a blend of two of the core's own, in the proportions that the loss gives their targets."

    class Check(Callback):
        order, run_valid, lams = mix.order + 1, False, []

        def after_loss(self):
            cb = self.learn.mix_up if mix is MixUp else self.learn.cut_mix
            lam, other, own = cb.lam.cpu(), cb.yb1[0].cpu(), self.y.cpu()
            assert_close(self.x.cpu().mean((1, 2, 3)), torch.lerp(other.float(), own.float(), lam))
            losses = [F.cross_entropy(self.pred.cpu(), y, reduction="none") for y in (other, own)]
            assert_close(self.loss.cpu(), torch.lerp(*losses, lam).mean())
            self.lams = [*self.lams, lam.mean().item()]

    y = digits()[1]
    data = y.float()[:, None, None, None].expand(-1, 1, 8, 8), y
    learn = learner(cores, lambda: nn.Sequential(nn.Flatten(), mlp()), dict(data=data), cbs=[mix(), check := Check()])
    learn.xla_fit(2, num_cores=cores)
    assert len(set(check.lams)) > 6


@on(2, "2 processes")
@full
def test_set_seed_repeats_and_draws_differ(cores):
    class Noise(Callback):
        run_valid = False

        def before_fit(self):
            self.loaded, self.dropped = [], []

        def after_batch(self):
            self.loaded.append(self.x[0, 0].item())
            self.dropped.append(str((self.pred != 0).tolist()))

    def draws(learn):
        import torch_xla.core.xla_model as xm

        learn.fit(2, cbs=(noise := Noise()))
        return xm.mesh_reduce("draws", [noise.loaded, [hash(d) for d in noise.dropped]], list)

    def two_calls():
        dls = dict(after_batch=lambda b: (torch.rand(b[0].shape), b[1]))
        learn = learner(cores, lambda: nn.Sequential(mlp(), nn.Dropout()), dls)
        return learn, [learn.xla_run(draws, num_cores=cores) for _ in range(2)]

    (learn, calls), (again, same_calls) = two_calls(), two_calls()
    assert calls == same_calls
    assert_same_weights(learn, again, atol=0)
    for kind in (0, 1):
        values = [value for call in calls for core in call for value in core[kind]]
        assert len(set(values)) == len(values) == 2 * cores * 12


def test_state_that_cannot_come_back_is_named(cores, capsys):
    class Countdown(Callback):
        def before_fit(self):
            self.total, self.left = 3, (i for i in range(3))

    learner(cores).xla_fit(1, cbs=(cb := Countdown()), num_cores=cores)
    assert cb.total == 3 and "left" not in vars(cb)
    assert "`Countdown.left` cannot be pickled" in capsys.readouterr().out


@pytest.mark.parametrize("event", ["after_batch", "after_pred"])
def test_a_callback_that_collects_predictions_gets_every_row_in_order(cores, event):
    def collect(cb):
        if not cb.training:
            cb.rows.append(cb.pred.argmax(1).cpu())

    cb = type("Collect", (Callback,), {event: collect})()
    cb.rows, learn = [], learner(cores, dls=dict(valid=43))
    learn.xla_fit(1, cbs=cb, num_cores=cores)
    assert torch.equal(torch.cat(cb.rows), learn.get_preds()[0].argmax(1))
    (note,) = learn.xla_report().notes
    assert f"whole validation set, because `Collect.{event}`" in note


def test_a_callback_that_only_transforms_leaves_validation_split(cores):
    class Sharpen(Callback):
        def after_pred(self):
            self.learn.pred = F.log_softmax(self.pred * 2, 1)

    learn = learner(cores, dls=dict(valid=160), cbs=Sharpen())
    assert_close(learn.xla_get_preds(num_cores=cores), learn.get_preds())
    assert learn.xla_report().steps == 5 and not learn.xla_report().notes


def test_a_callback_that_calls_the_model_between_steps_gets_pytorchs_numbers(cores):
    class Sample(Callback):
        def after_epoch(self):
            x = self.model[0].weight.detach()[None, None, :5, :5]
            self.resized = F.interpolate(x, scale_factor=1.5, mode="bilinear").cpu()

    ours, theirs = Sample(), Sample()
    learner().fit(1, cbs=theirs)
    learner(cores).xla_fit(1, cbs=ours, num_cores=cores)
    assert_close(ours.resized, theirs.resized, **WEIGHTS)


class Critic(Callback):
    "Trains a module of its own, with an optimizer of its own."

    run_valid = False

    def __init__(self):
        self.head = nn.Linear(10, 1)
        self.steps = torch.optim.Adam(self.head.parameters(), 1e-2, eps=1e-3)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.head(self.pred).square().mean()

    def after_step(self):
        self.steps.step()
        self.steps.zero_grad()


@on(1, 2, full=["2 processes"])
def test_weights_that_are_trained_beside_the_model(cores):
    def make(cores):
        scale = nn.Parameter(torch.ones(()))
        learn = learner(cores, cbs=Critic, loss_func=lambda pred, y: F.cross_entropy(pred * scale, y))
        learn.splitter, learn.others = (lambda model: [*model.parameters(), scale]), [scale, learn.critic.head.weight]
        return learn

    plain, learn = make(1), make(cores)
    for fit in (plain.fit, partial(learn.xla_fit, num_cores=cores)):
        set_seed(0)
        fit(1)
        fit(2)
    assert_same_training(learn, plain)
    assert_close(learn.others, plain.others, **WEIGHTS)
    assert learn.xla_report().replayed > 10 and "outside the model" not in str(learn.xla_report())


def test_a_weight_whose_gradient_is_not_averaged_is_reported(cores):
    class Hidden(Callback):
        def before_fit(self):
            self.kept = [nn.Parameter(one_param(self.model).new_ones(10))]

        def after_pred(self):
            self.learn.pred = self.pred * self.kept[0]

    (learn := learner(cores, cbs=Hidden)).xla_fit(1, num_cores=cores)
    assert "A weight outside the model gets the gradient of one core's share" in str(learn.xla_report())
