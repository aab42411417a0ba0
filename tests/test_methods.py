"""Each `xla_*` method against fastai's method of the same name."""

import inspect

from helpers import *

LAYOUTS = on(2, "2 processes", full=[8])


def two_groups(cores):
    return learner(cores, splitter=lambda model: [params(model[0]), params(model[1:])])


@pytest.mark.parametrize(
    "method, args",
    [
        ("fit_flat_cos", (2, 1e-2)),
        ("fit_sgdr", (2, 1, 1e-2)),
        ("fine_tune", (2, 1e-2)),
        ("fit", (1, slice(1e-3, 1e-2))),
    ],
)
def test_fit_methods(cores, method, args):
    learn = both(cores, method, *args, make=two_groups)
    assert learn.opt.frozen_idx == 0


def test_frozen_groups_stay_frozen_and_thaw(cores):
    plain, learn = two_groups(1), two_groups(cores)
    first = learn.model[0].weight.clone()
    for each, fit in ((plain, plain.fit), (learn, partial(learn.xla_fit, num_cores=cores))):
        each.freeze()
        fit(1)
        assert torch.equal(each.model[0].weight, first)
        each.unfreeze()
        fit(1, slice(1e-3, 1e-2))
    assert_same_training(learn, plain)


def test_the_signatures_are_fastais_with_keyword_options():
    options = [
        "num_cores",
        "master_cbs",
        "start_method",
        "spmd",
        "sync_bn",
        "replay",
        "shard",
        "fast_images",
        "steps_per_epoch",
    ]
    for name in [
        "fit",
        "fit_one_cycle",
        "fit_flat_cos",
        "fit_sgdr",
        "fine_tune",
        "lr_find",
        "validate",
        "get_preds",
        "tta",
    ]:
        ours, theirs = (inspect.signature(getattr(Learner, n)).parameters for n in (f"xla_{name}", name))
        assert [p for p in ours if p not in options] == list(theirs)
        assert all(ours[option].kind is inspect.Parameter.KEYWORD_ONLY for option in options)


@LAYOUTS
def test_lr_find(cores):
    plain = learner()
    wanted = plain.lr_find(end_lr=1e3, num_it=60, suggest_funcs=(valley, steep), show_plot=False)
    shutil.rmtree("models")
    learn = learner(cores)
    before = deepcopy(learn.model.state_dict())
    plt.close("all")
    found = learn.xla_lr_find(end_lr=1e3, num_it=60, suggest_funcs=(valley, steep), num_cores=cores)
    assert found._asdict() == pytest.approx(wanted._asdict()) and len(plt.gca().lines) >= 1
    assert learn.recorder.lrs == plain.recorder.lrs and len(learn.recorder.lrs) < 60  # it stopped at the divergence
    assert_close(learn.model.state_dict(), before, rtol=0, atol=0)
    assert not [path for path in Path().rglob("*")]
    plain.fit(1)
    learn.xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)


def tabular(items=300, bs=16):
    from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
    from fastai.tabular.all import Normalize as Scale

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(list("abc"), items), "size": rng.normal(size=items)})
    frame["label"] = np.where((frame["size"] > 0) ^ (frame.kind == "a"), "yes", "no")
    set_seed(0)
    dls = TabularDataLoaders.from_df(
        frame, ".", [Categorify, Scale], ["kind"], ["size"], "label", valid_idx=list(range(99)), bs=bs
    )
    return tabular_learner(dls, layers=[8], metrics=accuracy), frame


@LAYOUTS
@full
def test_get_preds_options(cores):
    learn, frame = tabular()
    unlabelled, shuffled = learn.dls.test_dl(frame.drop(columns="label")), learn.dls.valid.new(shuffle=True)
    for options in (
        dict(with_input=True, with_decoded=True, with_loss=True),
        dict(ds_idx=0),
        dict(dl=unlabelled, with_decoded=True),
        dict(dl=shuffled),
        dict(act=noop, reorder=False),
    ):
        set_seed(0)
        wanted = learn.get_preds(**options)
        set_seed(0)
        assert_close(
            learn.xla_get_preds(**options, num_cores=cores), wanted, msg=lambda text, o=options: f"{o}: {text}"
        )


def test_get_preds_saves_each_batch_once(cores):
    learn = learner(cores)
    for folder in ("ours", "theirs"):
        Path(folder).mkdir()
    learn.xla_get_preds(save_preds=Path("ours"), num_cores=cores)
    learn.get_preds(save_preds=Path("theirs"))
    ours, theirs = ({p.name: torch.load(p) for p in Path(folder).ls()} for folder in ("ours", "theirs"))
    assert len(ours) == 5
    assert_close(ours, theirs)


def test_get_preds_of_many_rows_sends_each_once(cores):
    rows = torch.arange(50_000.0)[:, None].expand(-1, 64).contiguous()
    learn = learner(cores, nn.Identity)
    preds, _ = learn.xla_get_preds(
        dl=DataLoader(TensorDataset(rows, rows[:, 0].long() % 64), bs=512), act=noop, num_cores=cores
    )
    assert torch.equal(preds, rows)
    assert learn.xla_report().steps == 49 and learn.xla_report().replayed >= 45


def test_validate_takes_a_loader_and_callbacks(cores):
    learn = learner(cores)
    for options in (dict(ds_idx=0), dict(dl=learn.dls.valid.new(bs=7))):
        learn.dls.train.shuffle = False
        assert_close(tensor(learn.xla_validate(**options, num_cores=cores)), tensor(learn.validate(**options)))


def test_a_users_metric_sees_every_batch_in_order(cores):
    class Targets(Metric):
        def reset(self):
            self.seen = []

        def accumulate(self, learn):
            self.seen += learn.y.tolist()

        @property
        def value(self):
            return sum(i * y for i, y in enumerate(self.seen))

    learn = learner(cores, metrics=[metric := Targets(), AccumMetric(lambda p, t: p.median(), flatten=False)])
    found = learn.xla_validate(num_cores=cores)
    assert metric.seen == digits()[1][200:270].tolist()
    assert_close(tensor(found), tensor(learn.validate()))


@on(2)
def test_save_pretrained_from_the_device(cores):
    from test_shard import hf, language_learner, llama

    learn = language_learner(cores, llama)
    learn.xla_run(lambda learn: learn.model.lm.save_pretrained("saved"), num_cores=cores)
    assert_close(hf.AutoModelForCausalLM.from_pretrained("saved").state_dict(), learn.model.lm.state_dict())
