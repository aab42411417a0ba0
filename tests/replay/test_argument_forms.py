"""Other spellings of an index, a constant, a cast or a comparison give plain fastai's result, and are replayed."""

from enum import IntEnum

from helpers import *

pytestmark = pytest.mark.filterwarnings("ignore:Every step waits")
LONG = dict(train=20 * BS, valid=8)
BY_CLASS = np.linspace(0.5, 1.5, 10).tolist()
LAST = IntEnum("Dim", dict(last=-1)).last


def each(pred, y):
    return F.cross_entropy(pred, y, reduction="none")


def assigned(pred, y, rows):
    hot = torch.zeros_like(pred)
    hot[rows, y.tolist()] = 1
    return (pred - hot) ** 2


def reordered(pred, y, order):
    return each(pred[order], y[order])


def with_its_gradient(pred, y, scale):
    each(pred.detach() * scale, y).mean().backward()
    return each(pred, y) * (1 + scale.grad.abs())


def fit(cores, loss):
    "Returns the report, once the training is seen to equal plain fastai's."
    make = partial(learner, loss_func=lambda pred, y: loss(pred, y).mean(), opt_func=SGD, dls=LONG)
    return both(cores, "fit", 1, 0.1, make=make).xla_report()


def assert_replayed(report):
    assert report.replayed >= 0.8 * report.steps and not report.traced_because and not report.fallbacks, report


ARGUMENTS = dict(
    range=lambda pred, y: -pred.log_softmax(1)[range(len(y)), y],
    L=lambda pred, y: each(pred[:, L(range(10))[::-1]], y),
    series=lambda pred, y: each(pred * pred.new_tensor(pd.Series(BY_CLASS)), y),
    complex=lambda pred, y: each(pred + torch.exp(1j * pred.detach()).real, y),
    enum=lambda pred, y: each(pred.log_softmax(LAST), y),
)


@on(1, 2)
@pytest.mark.parametrize("name", list(ARGUMENTS))
def test_an_argument_from_the_host(cores, name):
    assert_replayed(fit(cores, ARGUMENTS[name]))


LISTS = dict(
    index=lambda pred, y: -pred.log_softmax(1)[list(range(len(y))), y.tolist()],
    negative=lambda pred, y: -pred.log_softmax(1)[range(len(y)), (y - 10).tolist()],
    alone=lambda pred, y: reordered(pred, y, list(y.cpu().numpy().argsort())),
    assigned=lambda pred, y: assigned(pred, y, range(len(y))),
    new_tensor=lambda pred, y: pred.new_tensor([BY_CLASS[i] for i in y.tolist()]) * each(pred, y),
    new_tensor_of_integers=lambda pred, y: y.new_tensor([BY_CLASS[i] * 2 for i in y.tolist()]) * each(pred, y),
    new=lambda pred, y: pred.new([BY_CLASS[i] for i in y.tolist()]) * each(pred, y),
)


@on(1)
@pytest.mark.parametrize("name", list(LISTS))
def test_a_list_that_changes(cores, name):
    assert_replayed(fit(cores, LISTS[name]))


def test_a_list_that_changes_on_several_cores(cores):
    def after_pred(cb):
        order = random.Random(cb.iter).sample(range(10), 10)
        cb.learn.pred = cb.pred + cb.pred[:, order] * cb.pred.new_tensor(order) / 10

    def make(cores):
        return learner(cores, dls=LONG, opt_func=SGD, cbs=Callback(after_pred=after_pred))

    assert_replayed(both(cores, "fit", 1, 0.1, make=make).xla_report())


@on(1)
def test_a_list_of_flags_stays_a_mask(cores):
    fit(cores, lambda pred, y: pred[:, [True, False] * 5] ** 2)


ON_THE_HOST = dict(
    tensor=lambda y: y.cpu().max().to(y.device),
    number=lambda y: max(y.cpu().tolist()),
    array=lambda y: float(y.type(torch.FloatTensor).numpy().max()),
)


@pytest.mark.parametrize("name", list(ON_THE_HOST))
def test_a_loss_that_mixes_its_items_on_the_host(cores, name):
    report = fit(cores, lambda pred, y: each(pred, y) / (1 + ON_THE_HOST[name](y)))
    assert "global batch" in " ".join(report.notes)
    assert "keep it on the device" in " ".join(report.traced_because)


def test_a_loss_that_takes_its_items_out_of_sight_on_the_host_is_refused(chosen):
    def loss(pred, y):
        return each(pred, y).mean() / torch.LongTensor(y.cpu()).sum().to(y.device)

    assert "Pass `spmd=True`" in refusal(learner(chosen, loss_func=loss), chosen)


@on(1)
@pytest.mark.parametrize(
    "make",
    [
        lambda pred: torch.tensor(1.0, device=pred.device, requires_grad=True),
        lambda pred: pred.new_tensor(1.0, requires_grad=True),
    ],
    ids=["tensor", "new_tensor"],
)
def test_a_new_tensor_that_needs_its_gradient_is_a_leaf(cores, make):
    fit(cores, lambda pred, y: with_its_gradient(pred, y, make(pred)) if pred.requires_grad else each(pred, y))


OF_THE_BATCH = dict(
    class_of_the_cpu=lambda pred, y: each(pred, y.float().type(torch.LongTensor).to(pred.device)),
    name_of_the_cpu=lambda pred, y: each(pred, y) * (y > 4).type("torch.FloatTensor").to(pred.device),
    name_of_the_device=lambda pred, y: each(pred * torch.arange(10).type(pred.type()), y),
    cast_and_read=lambda pred, y: each(pred, y) * (1 if (y / 2).type(y.type()).max() < 4.1 else 2),
    contains=lambda pred, y: each(pred, y) * (2 if -100 in y else 1) * (2 if y[0] in y[[-1, 0]] else 1),
    equal=lambda pred, y: each(pred, y) * (1 + torch.equal(y, y % 10) + 2 * y.equal(y + 1) + 4 * y.equal(y[:1])),
    allclose=lambda pred, y: each(pred, y) * (1 + torch.allclose(y + 0.0, y + 0.5) + 2 * y.allclose(y + 1, atol=2)),
)


@on(1, 2)
@pytest.mark.parametrize("name", list(OF_THE_BATCH))
def test_a_cast_or_a_comparison_of_the_batch_needs_no_read(cores, name):
    assert_replayed(report := fit(cores, OF_THE_BATCH[name]))
    assert not report.reads, report


OF_PREDICTIONS = dict(
    cast=lambda pred, y: each(pred, y) * (pred[:, 0] > 0).type(torch.FloatTensor).to(pred.device),
    equal=lambda pred, y: each(pred, y) * (1 + torch.equal(pred, pred + 1) + 2 * pred.allclose(pred + 1e-9)),
)


@on(1, 2)
@pytest.mark.parametrize("name", list(OF_PREDICTIONS))
def test_a_cast_or_a_comparison_of_predictions_is_a_read(cores, name):
    assert_replayed(report := fit(cores, OF_PREDICTIONS[name]))
    assert report.reads and all(__file__ in read for read in report.reads), report


@on(1)
def test_a_cast_to_the_cpu_keeps_its_gradient(cores):
    report = fit(cores, lambda pred, y: each(pred.type(torch.FloatTensor).to(y.device), y))
    assert "takes a tensor that needs its gradient to the host" in " ".join(report.traced_because)


@on(1)
def test_the_name_of_a_type_on_the_device_outside_a_step(cores):
    def before_fit(cb):
        cb.scale = torch.arange(10).type(one_param(cb.model).type())

    def after_pred(cb):
        cb.learn.pred = cb.pred * cb.scale

    both(cores, "fit", 1, make=lambda cores: learner(cores, cbs=Callback(before_fit=before_fit, after_pred=after_pred)))


def masked(x, mask):
    (x := x.clone())[mask] = 0
    return x


def of_numbers(x, y, i):
    "Each takes a number or a mask that changes at every step. Sixteenths make ties, with `x` and with its bounds."
    n, drawn = i / 16, np.random.RandomState(i).rand(*x.shape) > 0.7
    return [
        *(compare(t, n) for compare in (operator.gt, operator.ge, torch.lt, Tensor.le) for t in (x, x.bfloat16())),
        x.bfloat16() >= n + 1e-4,
        *(x.clamp(-n, n), x.clip(max=n), torch.clamp(x, n, 0.5), x.clone().clamp_(min=n), x.bfloat16().clamp(n, 1)),
        *(x.masked_fill(x > 0.5, n), x.bfloat16().masked_fill(x > 0.5, n), x.clone().masked_fill_(x > 0.5, -i)),
        *((x > 0.5) * n, F.one_hot(y, 10) * (1 - n) + n, n - y, y / (1 + n), (1 + n) / (y + 1), y.sum() * n, y + n),
        *(x * np.float32(n), x / np.int64(i + 1), torch.multiply(x, n), x.subtract(x, alpha=n), x.divide(1 + n)),
        *(masked(x, drawn), masked(x, torch.from_numpy(drawn)), masked(x, (slice(None), drawn[0]))),
    ]


@on(1)
def test_numbers_and_masks_that_change(cores):
    class Scheduled(Callback):
        run_valid = False

        def before_fit(self):
            self.seen = []

        def after_loss(self):
            x = self.x.clone().requires_grad_()
            results = of_numbers(x, self.y, self.iter)
            (grad,) = torch.autograd.grad(sum(t.float().sum() for t in results if t.requires_grad), x)
            self.seen.append([t.detach() for t in (*results, grad)])

    theirs, ours = made = Scheduled(), Scheduled()
    each = iter(made)
    assert_replayed(both(cores, "fit", 1, make=lambda cores: learner(cores, dls=LONG, cbs=next(each))).xla_report())
    assert_close(ours.seen, theirs.seen)


@on(1)
def test_integers_stay_integers(cores):
    def after_pred(cb):
        n = np.int64(cb.iter) if cb.iter % 2 else cb.iter / 2
        cb.learn.pred = cb.pred * (2 if (cb.y * n).is_floating_point() else 1) + (cb.y + n)[:, None] % 3

    both(cores, "fit", 1, make=lambda cores: learner(cores, cbs=Callback(after_pred=after_pred), opt_func=SGD))


@on(1, 2)
def test_a_cpu_scalar_that_stands_for_a_number(cores):
    def layer(x):
        three, half = torch.tensor(3), torch.tensor(0.5)
        (x := x.clone())[:, three].mul_(2)  # a view, as for a number
        x[:, np.array(2)].mul_(3)
        x[:, three + 1 : three * 2] = half
        x = x.view(-1, torch.prod(torch.tensor(x.shape[1:])))
        x = torch.cat(x.split([three, 16 - three], 1)[::-1], 1)
        x = F.leaky_relu(F.pad(x, (three, -3)), negative_slope=half) * half + x.topk(three).values.sum(1, keepdim=True)
        x = torch.stack([x[:, i] for i in torch.arange(16)], 1)
        return x * torch.arange(three, device=x.device).sum() * torch.ones_like(half, device=x.device)

    make = partial(learner, model=lambda: mlp(Lambda(layer)), dls=LONG, opt_func=SGD)
    assert_replayed(report := both(cores, "fit", 1, make=make).xla_report())
    assert not report.reads, report
