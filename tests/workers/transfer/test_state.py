"""What changes on a core reaches the loader processes and the notebook, and what does not change stays where it is."""

import array as arrays
import weakref

from helpers import *

from fastai_xla import calls
from fastai_xla.objects.snapshots import Snapshot
from fastai_xla.objects.storages import TensorTable
from fastai_xla.util.channel import Channel


class Slotted:
    __slots__ = ("count", "later")

    def __init__(self):
        self.count = 0


EDITS = {
    "a long list": (lambda: [[i] for i in range(5000)], lambda x: x[4000].append(1), lambda x: len(x[4000]) - 1),
    "a long dict": (lambda: dict.fromkeys(range(5000), 0), lambda x: x.update({9: x[9] + 1}), lambda x: x[9]),
    "a large array": (lambda: np.zeros(2**21 + 1), lambda x: np.add.at(x, -1, 1), lambda x: x[-1]),
    "a strided array": (lambda: np.zeros((4, 4))[::-1, 1], lambda x: np.add.at(x, 1, 1), lambda x: x[1]),
    "an object array": (lambda: np.array([[], None], object), lambda x: x[0].append(1), lambda x: len(x[0])),
    "a frame": (lambda: pd.DataFrame({"a": [0]}), lambda x: x.__setitem__("a", x.a + 1), lambda x: x.a[0]),
    "a series": (lambda: pd.Series([0]), lambda x: x.__setitem__(0, x[0] + 1), lambda x: x[0]),
    ".data": (lambda: torch.zeros(3), lambda x: x.data.add_(1), lambda x: x[0]),
    ".data =": (lambda: torch.zeros(3), lambda x: setattr(x, "data", x + 1), lambda x: x[0]),
    ".numpy()": (lambda: list(torch.zeros(50, 2)), lambda x: np.add.at(x[7].numpy(), 0, 1), lambda x: x[7][0]),
    "a subclass": (lambda: TensorImage(torch.zeros(3)), lambda x: x.data.add_(1), lambda x: x[0]),
    "slots": (Slotted, lambda x: setattr(x, "count", x.count + 1), lambda x: x.count),
    "bytes": (bytearray, lambda x: x.append(1), len),
    "an array.array": (lambda: arrays.array("i"), lambda x: x.append(1), len),
    "a log": (io.StringIO, lambda x: x.write("a"), lambda x: len(x.getvalue())),
    "metadata": (lambda: TensorImage([0], n=0), lambda x: setattr(x, "n", x.n + 1), lambda x: x.n),
    "opaque": (lambda: [iter(range(9))], lambda x: next(x[0]), lambda x: 9 - operator.length_hint(x[0])),
}


@pytest.mark.parametrize("kind", EDITS)
def test_a_snapshot_sees_each_kind_of_change_and_nothing_else(kind):
    make, edit, read = EDITS[kind]
    before = Snapshot([held := make()])
    assert read(held) == 0 and before.is_current()
    edit(held)
    assert not before.is_current()


def test_a_snapshot_follows_a_transform_to_the_globals_that_it_reads():
    scale = {"by": 1}

    class Scale(Transform):
        def encodes(self, x):
            return x * scale["by"]

    before = Snapshot(tfm := Scale())
    assert tfm(1) == 1 and before.is_current()
    scale["by"] = 2
    assert not before.is_current()


def test_tensors_and_arrays_arrive_with_their_values_and_their_overlaps():
    x, labels = torch.rand(100, 6), np.arange(24).reshape(4, 6)
    views = [
        *x[torch.randperm(100)],
        *x.T,
        *x[:40].unfold(0, 3, 1),
        x[:0],
        x[0].expand(3, 6),
        *[x[5] for _ in range(20)],
    ]
    sent = [*views, torch.tensor(True), x.bfloat16(), labels, labels[::-1, 1], labels.T, torch.from_numpy(labels)[1]]
    built, layouts = pickle.loads(pickle.dumps(TensorTable(sent), protocol=5)).build()
    assert len(set(map(id, built))) == len(sent) and not layouts.moved()
    for copy_, original in zip(built, sent, strict=True):
        assert type(copy_) is type(original) and copy_.dtype == original.dtype and copy_.tolist() == original.tolist()
    built[-4][1, 1] = -1
    assert built[-3][2] == built[-2][1, 1] == built[-1][1] == -1 and labels[1, 1] == 7


def test_what_cannot_be_looked_into_is_never_current():
    assert not Snapshot([(i for i in range(3))]).is_current()


class WeakAverage:
    "As torch_ema's, which refers to the weights weakly, and ema_pytorch's, whose `__new__` takes the model."

    def __new__(cls, model):
        return super().__new__(cls)

    def __init__(self, model):
        self.refs = [weakref.ref(p) for p in model.parameters()]
        self.means = [p.detach().clone() for p in model.parameters()]

    def update(self):
        self.means = [mean.to(ref()).lerp(ref().data, 0.1) for mean, ref in zip(self.means, self.refs, strict=True)]


@pytest.mark.parametrize("made_in_the_notebook", [True, False])
def test_weak_references_and_a_new_that_needs_arguments(cores, made_in_the_notebook):
    class Averaging(Callback):
        def before_fit(self):
            self.average = vars(self).get("average") or WeakAverage(self.model)

        def after_step(self):
            self.average.update()

    def make(cores):
        learners.append(learn := learner(cores, cbs=Averaging))
        learn.averaging.average = WeakAverage(learn.model) if made_in_the_notebook else None
        return learn

    learners = []
    learn = both(cores, "fit", 2, make=make)
    theirs, ours = (each.averaging.average for each in learners)
    assert_close(ours.means, theirs.means, **WEIGHTS)
    assert all(ref() is p for ref, p in zip(ours.refs, learn.model.parameters(), strict=True))


def test_a_weak_reference_to_what_the_workers_would_not_have_is_refused():
    learn, elsewhere = learner(), mlp()
    learn.refs = [weakref.ref(learn.model), weakref.ref(elsewhere)]
    with pytest.raises(pickle.PicklingError, match=r"`learn.refs\[1\]` \(a ReferenceType\) cannot be sent"):
        learn.xla_fit(1)


def test_a_callbacks_state_of_each_kind_reaches_the_users_own_objects(cores):
    class Edit(Callback):
        def after_epoch(self):
            for kind, value in self.held.items():
                EDITS[kind][1](value)
            self.draws.random()
            self.made = Slotted()

    held, cb, draws = {kind: make() for kind, (make, _, _) in EDITS.items()}, Edit(), np.random.default_rng(0)
    cb.held, cb.draws = dict(held), draws
    learner(cores).xla_fit(2, cbs=cb, num_cores=cores)
    assert {kind: float(EDITS[kind][2](value)) for kind, value in held.items()} == dict.fromkeys(EDITS, 2)
    assert all(cb.held[kind] is value for kind, value in held.items())
    assert draws.random() == np.random.default_rng(0).random(3)[-1] and type(cb.made) is Slotted


class Labelled:
    def __init__(self, x, labels):
        self.x, self.labels = x, labels

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], int(self.labels[i] if isinstance(self.labels, np.ndarray) else self.labels.y[i])


@pytest.mark.parametrize("form", ["lists", "tensors", "a view", "a frame"])
@full
def test_relabelling_reaches_the_loaders_and_the_notebook_and_restarts_only_then(cores, form):
    def make(cores):
        (x, y), learn = digits(), learner(cores)
        labels, frame, pairs = y.numpy().copy(), pd.DataFrame({"y": y.tolist()}), list(zip(x, y, strict=True))
        lists = list(map(list, pairs))

        def relabel(cb):
            if cb.epoch == 2:
                labels[:] = frame["y"] = labels % 2
                for item in lists if form == "lists" else ():
                    item[1] = item[1] % 2
                if form == "tensors":
                    y.numpy()[:] = labels

        forms = {"lists": lists[:1100], "tensors": pairs[:1100], "a view": Labelled(x[:200], labels[:200])}
        learn.dls.train = DataLoader(forms.get(form, Labelled(x[:200], frame)), bs=BS // cores, drop_last=True)
        return learn.add_cb(Callback(before_epoch=relabel))

    plain, learn = make(1), make(cores)
    plain.fit(3)
    learn.xla_fit(3, cbs=(seen := LoaderProcesses()), num_cores=cores)
    assert_same_training(learn, plain)
    assert {int(learn.dls.train.dataset[i][1]) for i in range(200)} == {0, 1}
    assert seen.by_epoch[0] == seen.by_epoch[1] != seen.by_epoch[2]


@pytest.fixture
def answers(monkeypatch):
    "The size in bytes of each state that reaches the notebook."
    sizes, receive = [], Channel.receive

    def counting(channel):
        message = receive(channel)
        if message[0] in ("state", "done") and message[1]:
            sizes.append(sum(memoryview(part).nbytes for part in message[1]))
        return message

    monkeypatch.setattr(Channel, "receive", counting)
    return sizes


def test_an_unchanged_dataset_does_not_come_back(cores, answers):
    learn, items = learner(cores), list(zip(torch.rand(20_000, 64), torch.zeros(20_000).long(), strict=True))
    learn.dls.train = DataLoader(items, bs=BS // cores, n=200)
    learn.xla_fit(1, num_cores=cores)
    assert len(answers) == 2 and max(answers) < 2**17


@on(2, full=[1, "2 processes"])
@pytest.mark.parametrize(
    "core, order", [(-1, 0), *(pytest.param(*case, marks=full) for case in [(0, 0), (0, 99), (-1, 99)])]
)
def test_an_error_after_an_epoch_keeps_that_epoch(cores, core, order):
    "The recorder's order is 50."

    class Fail(Callback):
        def after_epoch(self):
            if self.epoch == 1 and rank() == core % cores:
                raise ValueError("no room")

    Fail.order, plain, learn = order, learner(), learner(cores)
    plain.fit(2)
    with pytest.raises(XLAWorkerError, match=r"ValueError: .*`Fail`.*\s+no room"):
        learn.xla_fit(3, cbs=Fail(), num_cores=cores)
    assert_same_training(learn, plain)


def with_frozen_body(cores):
    learn = learner(cores, lambda: mlp(nn.Linear(16, 2**15), nn.Linear(2**15, 16)))
    learn.model[1:3].requires_grad_(False)
    return learn


def test_frozen_weights_go_once_and_never_come_back(cores, answers):
    learn = both(cores, "fit", 2, make=with_frozen_body)
    learn.xla_fit(2, cbs=SaveModelCallback(), num_cores=cores)  # it loads the same frozen weights
    frozen = learn.model[1].weight.nbytes
    assert len(answers) == 6 and max(answers) < frozen / 8 and calls.warm.pool.arena.written < frozen / 8


def test_frozen_weights_are_not_fetched_from_the_device(cores):
    def fetched(learn):
        import torch_xla.debug.metrics as met

        before = (met.metric_data("InboundData") or [0, 0])[1]
        learn.fit(2)
        return met.metric_data("InboundData")[1] - before

    learn = with_frozen_body(cores)
    assert 0 < learn.xla_run(fetched, num_cores=cores) < learn.model[1].weight.nbytes / 4


def test_a_frozen_weight_that_was_changed_comes_back(cores):
    def edit(cb):
        if cb.epoch == 1:
            cb.model[1].weight.data.mul_(0.5)
            for scale in (3, 2):  # the second may get the memory that the first freed
                cb.model[2].bias.data.copy_(torch.ones(16) / scale)

    both(cores, "fit", 2, make=lambda cores: with_frozen_body(cores).add_cb(Callback(after_epoch=edit)))
