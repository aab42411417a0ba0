"""Each kind of data, model, loader and optimizer, against plain fastai."""

from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, TabularDataLoaders, tabular_learner
from helpers import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, WeightedRandomSampler

SYNC = dict(sync_bn=True)


def test_tabular(cores, exports):
    def make(cores):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({"kind": rng.choice(list("abc"), 300), "size": rng.normal(size=300)})
        frame["label"] = np.where((frame["size"] > 0) ^ (frame.kind == "a"), "yes", "no")
        frame.loc[::7, "size"] = np.nan
        frame["noise"] = rng.normal(size=300)  # or filled rows would be equal, and rounding would break the AUC's ties
        set_seed(0)
        procs = [Categorify, FillMissing, Normalize]
        dls = TabularDataLoaders.from_df(
            frame, ".", procs, ["kind"], ["size", "noise"], "label", valid_idx=list(range(99)), bs=BS // cores
        )
        return tabular_learner(dls, layers=[8], metrics=[accuracy, RocAucBinary()], opt_func=SGD)

    learn = both(cores, "fit_one_cycle", 2, 0.1, make=make, options=SYNC | dict(cbs=(seen := LoaderProcesses())))
    seen.assert_same_each_epoch()
    assert learn.xla_report().replayed
    exports(learn)


def test_collaborative_filtering(cores, exports):
    def make(cores):
        ratings = pd.DataFrame(np.random.default_rng(0).integers(1, [20, 30, 6], (400, 3)), columns=list("uir"))
        set_seed(0)
        dls = CollabDataLoaders.from_df(ratings, seed=0, bs=BS // cores)
        return collab_learner(dls, n_factors=4, y_range=(0, 5.5), metrics=[rmse, mae])

    exports(both(cores, "fit_one_cycle", 2, 1e-2, make=make))


class Recurrent(Module):
    def __init__(self):
        self.cell, self.out = nn.LSTMCell(16, 8), nn.Linear(8, 1)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.out(state[0])


@pytest.mark.parametrize("weights", [torch.float32, torch.float64])
def test_an_lstm_cell_on_float64_data(cores, weights, capsys):
    def make(cores, dtype):
        x, y = (column.to(dtype) for column in digits())
        return learner(cores, Recurrent, dict(data=(x.view(-1, 4, 16), y[:, None] / 10)), nn.MSELoss(), mae)

    plain = make(1, torch.float32)  # its recorder cannot take float64
    plain.fit(2)
    learn = make(cores, torch.float64)
    learn.model.to(weights)
    learn.xla_fit(2, num_cores=cores)
    assert capsys.readouterr().out.count("float64 becomes float32") == 1 and learn.model.out.weight.dtype == weights
    learn.model.float()
    assert_same_training(learn, plain)


@on(1)
@pytest.mark.parametrize(
    "loss_func, targets, message",
    [
        (nn.BCEWithLogitsLoss(), lambda y: y[:, None] % 2, r"float32\[32, 1\] and targets of int64\[32, 1\]"),
        pytest.param(nn.MSELoss(), lambda y: y.float(), r"float32\[32, 1\] and targets of float32\[32\]", marks=full),
        pytest.param(
            MSELossFlat(),
            lambda y: y.float()[:, None].expand(-1, 3),
            r"float32\[32, 1\] for targets of float32\[32, 3\]",
            marks=full,
        ),
    ],
)
def test_targets_that_do_not_suit_the_loss(cores, loss_func, targets, message):
    x, y = digits()
    learn = learner(cores, partial(mlp, outputs=1), dict(data=(x, targets(y))), loss_func, metrics=None)
    with pytest.raises(XLAWorkerError, match=message) as raised:
        learn.xla_fit(1, num_cores=cores)
    assert "torch_xla::" not in str(raised.value)


def test_a_subclasses_get_idxs(cores):
    class Evens(DataLoader):
        def get_idxs(self):
            return [i - i % 2 for i in super().get_idxs()]

    both(cores, "fit", 2, make=partial(learner, dls=dict(dl_type=Evens)))


def test_weighted_dataloaders(cores):
    def make(cores):
        set_seed(0)
        x, y = digits()
        sets = Datasets(range(300), [[lambda i: x[i]], [lambda i: y[i]]], splits=[range(200), range(200, 300)])
        dls = sets.weighted_dataloaders(np.arange(1.0, 201), bs=BS // cores, num_workers=0)
        return Learner(dls, mlp(), CrossEntropyLossFlat())

    both(cores, "fit", 2, make=make)


@pytest.mark.parametrize("sampler", [None, "weighted"])
def test_a_torch_loader_with_its_collate_fn_and_sampler(cores, sampler):
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return 1 - x, y

    def make(cores):
        set_seed(0)
        train, valid = (dl.dataset for dl in loaders().loaders)
        order = dict(sampler=WeightedRandomSampler(range(1, 201), 150)) if sampler else dict(shuffle=True)
        dls = DataLoaders(
            TorchLoader(train, BS // cores, collate_fn=collate, drop_last=True, **order),
            TorchLoader(valid, BS // cores, collate_fn=collate),
        )
        return Learner(dls, mlp(), CrossEntropyLossFlat(), metrics=accuracy)

    both(cores, "fit", 2, make=make)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*(column[:192] for column in digits()), strict=True)


def test_an_iterable_dataset_needs_a_length(cores):
    class Sized(Stream):
        def __len__(self):
            return 192

    def make(dataset, cores):
        learn = learner(cores)
        learn.dls.loaders[0] = TorchLoader(dataset, BS // cores)
        return learn

    both(cores, "fit", 2, make=partial(make, Sized()))
    with pytest.raises(TypeError, match="has no length.*`__len__`"):
        make(Stream(), cores).xla_fit(1, num_cores=cores)


OPTIMIZERS = {
    "sgd": partial(SGD, mom=0.9),
    "rmsprop": RMSProp,
    "radam": RAdam,
    "qhadam": QHAdam,
    "larc": Larc,
    "lamb": Lamb,
    "ranger": ranger,
    "adamw": partial(OptimWrapper, opt=torch.optim.AdamW),
}


@pytest.mark.parametrize("name", ["lamb", "larc", "adamw", *in_full("sgd", "rmsprop", "radam", "qhadam", "ranger")])
def test_optimizers(cores, name):
    def make(cores):
        return learner(
            cores, dls=dict(train=20 * BS), opt_func=OPTIMIZERS[name], splitter=lambda m: [params(m[0]), params(m[2])]
        )

    plain = make(1)
    plain.fit_one_cycle(2, slice(1e-3, 1e-2))
    plain.fit(1)
    learn = make(cores)
    learn.xla_fit_one_cycle(2, slice(1e-3, 1e-2), cbs=(seen := Counts()), num_cores=cores)
    report, second = learn.xla_report(), seen.passes[1]
    learn.xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)
    assert second.graphs == 20 * cores and second.reads == reads_in_a_pass(20, cores)
    assert second.compiles == 0
    assert not report.reads and not report.traced_because
