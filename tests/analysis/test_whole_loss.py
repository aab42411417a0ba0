"""A loss that is no mean over items trains as it does on the global batch, or is refused."""

from helpers import *

from fastai_xla.analysis.mixing import Mixing

pytestmark = pytest.mark.filterwarnings("ignore:Every step waits", "ignore:XLA cannot run")


def hot(y):
    return (y[:, None] == torch.arange(10, device=y.device)).float()


def each(p, y):
    return F.cross_entropy(p, y, reduction="none")


def dice(p, y):
    p, y = p.softmax(1), hot(y)
    score = 2 * (p * y).sum(0) + 1
    score /= (p + y).sum(0) + 1
    return 1 - score.mean()


def contrastive(p, y):
    p = F.normalize(p, dim=1)
    return -((p @ p.T).log_softmax(1) * (y[:, None] == y[None])).mean()


def rmse(p, y):
    return F.mse_loss(p, hot(y)).sqrt()


MEANS = {
    "focal": FocalLossFlat(),
    "smoothed": LabelSmoothingCrossEntropyFlat(),
    "two terms": lambda p, y: 0.3 * F.cross_entropy(p, y) + F.l1_loss(p, hot(y)) / 2 + 1,
    "stacked": lambda p, y: torch.stack([each(p, y).mean(), p.abs().mean()]).sum(),
    "distilled": lambda p, y: F.kl_div(p.log_softmax(-1), hot(y), reduction="batchmean"),
    "gathered": lambda p, y: -p.log_softmax(dim=1).gather(1, y.unsqueeze(1)).squeeze(1).mean(),
    "flat": lambda p, y: F.binary_cross_entropy_with_logits(p.view(-1), hot(y).flatten()),
    "dice of each item": lambda p, y: ((p.sigmoid() * hot(y)).sum(1) / p.sigmoid().sum(dim=(1,))).mean(),
    "columns": lambda p, y: torch.cat([p[:, :3], p[..., 5:]], 1).clamp(0).max(1).values.mean(0),
    "permuted": lambda p, y: p.reshape(-1, 2, 5).permute(0, 2, 1).transpose(1, 2).norm(dim=-1).mean(),
    "class weights": lambda p, y: (torch.arange(10.0).to(p) * p**2).mean(),
    "checked": lambda p, y: each(p, y).mean() if (y >= 0).all() else None,
}
MIXED = {
    "rmse": rmse,
    "dice": dice,
    "contrastive": contrastive,
    "masked mean": lambda p, y: (each(p, y) * (y < 4)).sum() / (y < 4).sum(),
    "sum": lambda p, y: F.cross_entropy(p, y, reduction="sum") / 10,
    "selected": lambda p, y: each(p, y)[y < 7].mean(),
    "hardest": lambda p, y: each(p, y).topk(2).values.mean(),
    "centred": lambda p, y: (p - p.mean(0)).square().mean(),
    "broadcast": lambda p, y: (p[:, :1] - y).square().mean(),
    "product": lambda p, y: each(p, y).mean() * p.abs().mean(),
    "listwise": lambda p, y: (p[:, 0].log_softmax(-1) * y).mean(),
    "cumulative": lambda p, y: p.cumsum(0).square().mean(),
    "neighbours": lambda p, y: (p * p.roll(1, 0)).mean(),
    "distances": lambda p, y: torch.cdist(p, p * 2).mean(),
    "linear": lambda p, y: F.linear(p, p).square().mean(),
    "in one row": lambda p, y: p.view(1, -1).norm(dim=1).mean(),
    "transposed": lambda p, y: p.transpose(0, 1).std(-1).mean(),
    "spread": lambda p, y: p.var(),
    "loop": lambda p, y: sum(row.square().mean() for row in p),
}


@pytest.mark.parametrize("items", [1, 2, 10])
def test_what_is_taken_for_a_mean_is_one(items):
    generator = torch.Generator().manual_seed(0)
    p, y = torch.randn(4 * items, 10, generator=generator), torch.arange(4 * items) * 3 % 11 % 10
    shares = list(zip(p.split(items), y.split(items), strict=True))
    for name, func in (MEANS | MIXED).items():
        if items == 1 and name == "hardest":
            continue
        with Mixing(shares[0], items) as mixing:
            loss = func(*shares[0])
        assert bool(mixing.where(loss)) == (name in MIXED), name
        averaged = sum(float(func(*share)) for share in shares) / 4
        assert math.isclose(averaged, func(p, y), rel_tol=1e-5) == (name in MEANS), name


def fit_both(cores, loss_func, epochs=1, **kwargs):
    "`loss_func` makes one. Returns the report."

    def make(cores):
        learn = learner(cores, loss_func=loss_func(), opt_func=SGD, lr=0.3, **kwargs)
        learn.dls.valid.bs = 70
        return learn

    learn = both(cores, "fit", epochs, make=make)
    return learn, learn.xla_report()


@on(2, "2 processes", full=[8, "8 processes"])
@pytest.mark.parametrize("name", ["dice", "contrastive", "masked mean", *in_full("rmse", "sum", "hardest", "centred")])
def test_a_loss_that_mixes_the_items(cores, name):
    _, report = fit_both(cores, lambda: MIXED[name])
    (note,) = report.notes
    assert f"at {__file__}:" in note and note.endswith("every core computes it on the global batch")
    assert report.replayed >= 4 and not report.traced_because


@on(2, "2 processes")
@pytest.mark.parametrize("func", [MIXED["selected"], lambda p, y: each(p, y).mean() / (y < 7).sum().item()])
@full
def test_one_that_needs_values_on_the_host(cores, func):
    fit_both(cores, lambda: func)


def test_a_mean_stays_on_its_core(cores):
    def loss(p, y):
        return MEANS["two terms"](p, y) + (p * (y > 2).unsqueeze_(1)).mean()

    _, report = fit_both(cores, lambda: loss)
    assert not report.notes and report.replayed == 5


@pytest.mark.parametrize("event", ["after_loss", "after_batch"])
def test_beside_a_callback_that_reads_the_loss(cores, event):
    reader = type("Reads", (Callback,), {event: lambda cb: cb.loss.item(), "run_valid": False})
    _, report = fit_both(cores, lambda: dice, cbs=reader)
    if event == "after_loss":
        assert report.traced_because[0].startswith(f"`item` at {__file__}")
        assert "or read it in `after_batch`)" in report.traced_because[0] and "`.detach()`" not in str(report)
    assert report.replayed == (4 if event == "after_batch" else 0)


def test_beside_a_callback_that_cancels_before_the_backward_pass(cores):
    class Skips(Callback):
        def before_backward(self):
            if self.iter == 2:
                raise CancelBatchException

    (reason,) = fit_both(cores, lambda: dice, cbs=Skips)[1].traced_because
    assert reason.startswith("`Skips.before_backward` may read or cancel")


class Learned(Module):
    "With a weight, a counter and a log."

    def __init__(self):
        self.scale, self.calls, self.log = nn.Parameter(torch.ones(())), 0, []

    def forward(self, p, y):
        self.calls += 1
        self.log.append(len(y))
        return rmse(p * self.scale, y) * min(self.calls / 4, 1) + self.scale.square()


def test_its_python_takes_effect_once_a_step_and_its_weights_train(cores):
    class Trains(Callback):
        def before_fit(self):
            self.opt.param_lists[0].append(self.loss_func.scale)

    learn, _ = fit_both(cores, Learned, 2, cbs=Trains)
    assert learn.loss_func.calls == 14 and learn.loss_func.log == ([BS] * 6 + [70]) * 2
    assert learn.loss_func.scale < 0.5


def test_one_that_begins_to_mix_in_a_later_epoch_with_accumulation(cores):
    class Later:
        calls = 0

        def __call__(self, p, y):
            self.calls += p.requires_grad
            return F.cross_entropy(p, y) + (dice(p, y) if self.calls > 6 else 0)

    fit_both(cores, Later, 2, cbs=GradientAccumulation(2 * BS))


def test_fastais_focal_and_dice_together(cores):
    class Combined:
        def __call__(self, p, y):
            p, y = p[..., None, None], y[:, None, None]
            return FocalLossFlat(axis=1)(p, y) + DiceLoss(axis=1)(p, y) / 100

    fit_both(cores, Combined)


def test_a_dict_of_predictions_and_targets_of_every_type(cores):
    class Heads(Module):
        def __init__(self):
            self.body = mlp()

        def forward(self, x):
            return {"logits": self.body(x), "penalty": self.body[0].weight.square().mean()}

    def loss(out, y, group, kept, weight):
        alike = (group[:, None] == group) & kept
        return ((each(out["logits"], y) * weight)[:, None] * alike).sum() / alike.sum() + out["penalty"]

    def make(cores):
        x, y = digits()
        data = x, y, (y % 3 - 1) * 2**40 - y % 2, y > 2, (y + 1).to(torch.uint8)
        learn = learner(cores, Heads, dict(data=data), loss, metrics=None, opt_func=SGD)
        learn.dls.valid.bs, learn.dls.train.n_inp, learn.dls.valid.n_inp = 70, 1, 1
        return learn

    both(cores, "fit", 1, make=make)


def test_one_that_changes_its_inputs_is_not_run_on_them_twice(cores):
    learn = learner(cores, loss_func=lambda p, y: rmse(p, y.view(-1).add_(1) - 1))
    learn.xla_fit(1, num_cores=cores)
    first, later = learn.xla_report().notes
    assert first.endswith("each core takes its own loss") and later.endswith("on the global batch")


def keeping(learn):
    learn.model[0].register_forward_hook(lambda layer, args, out: setattr(layer, "kept", out))
    return lambda p, y: rmse(p, y) + learn.model[0].kept.square().mean()


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (keeping, "takes more from the batch"),
        (lambda learn: lambda p, y: rmse(p.view(BS // 2, 10), y), "on the global batch it raises RuntimeError"),
    ],
)
def test_one_that_cannot_be_given_the_global_batch_is_refused(chosen, make, why):
    learn = learner(chosen, dls=dict(valid=64))
    learn.loss_func = make(learn)
    assert re.match(f"The loss is no mean over items .`sqrt` at {__file__}.*{why}", refusal(learn, chosen))


def test_one_that_mixes_on_some_cores_only(cores):
    learn = learner(cores, loss_func=lambda p, y: rmse(p, y) if rank() else p.square().mean())
    learn.xla_fit(1, num_cores=cores)
    assert len(learn.recorder.lrs) == 6 and "on some cores only" in str(learn.xla_report())


def test_batches_of_different_shapes_are_refused(chosen):
    class Ragged(Callback):
        def after_pred(self):
            self.learn.pred = self.pred[:, : 9 + rank()]

    learn = learner(chosen, loss_func=lambda p, y: p.square().mean().sqrt(), cbs=Ragged)
    assert "the cores' batches differ in shape" in refusal(learn, chosen)


def test_predictions_too_large_to_gather_are_refused(chosen):
    class Large(Callback):
        def after_pred(self):
            self.learn.pred = self.pred[:, None].expand(-1, 2**19, -1)

    learn = learner(chosen, loss_func=lambda p, y: p[:, 0].square().mean().sqrt(), metrics=None, cbs=Large)
    assert "would take 640 MB" in refusal(learn, chosen)
