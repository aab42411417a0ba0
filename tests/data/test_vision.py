"""fastai's vision learners, on image files."""

from helpers import *


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    for i, (x, y) in enumerate(zip(*(column[:320] for column in digits()), strict=True)):
        path = root / ("training" if i < 256 else "testing") / str(int(y)) / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((x.view(8, 8) * 255).byte().numpy()).save(path)
    return root


def images(folder, bs, size=28, target=CategoryBlock, get_y=parent_label, **kwargs):
    set_seed(0)
    block = DataBlock(
        (ImageBlock, target),
        get_items=lambda path: get_image_files(path).sorted(),
        splitter=GrandparentSplitter("training", "testing"),
        get_y=get_y,
        item_tfms=Resize(size),
        **kwargs,
    )
    return block.dataloaders(folder, bs=bs, num_workers=0)


def thin(pretrained=False, **kwargs):
    "A body in the form that `vision_learner` cuts."
    return nn.Sequential(*(ConvLayer(n, 8, stride=2, act_cls=nn.Tanh) for n in (3, 8)), nn.AdaptiveAvgPool2d(1))


# Near the kink of a ReLU or a maximum, a rounding error moves plain fastai's own losses by 1e-3.
SMOOTH = dict(pretrained=False, ps=0, lin_ftrs=[], concat_pool=False, opt_func=SGD)


def assert_reports_its_own_metrics(learn):
    assert_close(tensor(learn.recorder.values[-1][1:]), tensor(learn.validate()), rtol=1e-4, atol=1e-4)
    report = learn.xla_report()
    assert not (report.fallbacks or report.reads or report.traced_because), report


@pytest.mark.parametrize("arch", [thin, pytest.param(resnet18, marks=[full, pytest.mark.timeout(900)])])
def test_frozen_then_unfrozen_on_folders_of_images(cores, folder, exports, arch, monkeypatch):
    if arch is resnet18:  # its arithmetic needs the optimizing compiler
        monkeypatch.delenv("XLA_FLAGS")
    learn = vision_learner(images(folder, bs=64), arch, metrics=accuracy, pretrained=False)
    learn.freeze()  # as `pretrained=True` does
    stem = next(learn.model.parameters())
    before = stem.clone()
    learn.xla_fit(5, lr=3e-2, num_cores=cores)
    assert torch.equal(stem, before) and learn.recorder.values[-1][0] < learn.recorder.values[0][0]
    learn.unfreeze()
    learn.xla_fit_one_cycle(2, lr_max=slice(1e-4), num_cores=cores)
    assert not torch.equal(stem, before) and len(learn.recorder.lrs) == 4
    assert_reports_its_own_metrics(learn)
    del learn.arch  # loading `thin` would import this module, and with it the library
    vars(learn).get("__stored_args__", {}).pop("arch", None)  # Colab's fastcore keeps it here too
    exports(learn)


def test_the_defaults_match_plain_fastai(cores, folder):
    def make(cores):
        dls = images(folder, BS // cores, batch_tfms=Normalize.from_stats(*imagenet_stats))
        return vision_learner(dls, thin, metrics=error_rate, **SMOOTH)

    both(cores, "fine_tune", 1, 0.01, make=make, options=dict(sync_bn=True))


def test_augmentation_and_tta(cores, folder):
    learn = vision_learner(images(folder, 16, batch_tfms=aug_transforms()), thin, pretrained=False, metrics=accuracy)
    learn.xla_fit_one_cycle(2, cbs=[seen := Counts(), processes := LoaderProcesses()], num_cores=cores)
    processes.assert_same_each_epoch()
    assert seen.epochs[1].compiles == 0
    assert_reports_its_own_metrics(learn)

    (augmented, plain), targets = learn.xla_tta(n=2, beta=None, num_cores=cores)
    assert_close((plain, targets), learn.get_preds())
    assert 0 < (augmented - plain).abs().max() < 0.5
    flip = dict(item_tfms=[Resize(28), ToTensor()], batch_tfms=[IntToFloatTensor(), Flip(p=1.0)])
    assert_close(learn.xla_tta(n=2, **flip, num_cores=cores), learn.tta(n=2, **flip))


@full
def test_a_timm_model(cores, folder):
    def make(cores):
        dls = images(folder, 128 // cores, size=32)
        return vision_learner(dls, "test_resnet", metrics=accuracy, act_layer="tanh", **SMOOTH)

    assert_reports_its_own_metrics(both(cores, "fit", 1, 1e-3, make=make, options=dict(sync_bn=True)))


def tags(path):
    return [f"bit {bit}" for bit in (1, 2, 4) if int(path.parent.name) & bit]


def test_multi_label(cores, folder):
    def make(cores):
        dls = images(folder, BS // cores, target=MultiCategoryBlock, get_y=tags)
        return vision_learner(dls, thin, metrics=[accuracy_multi, F1ScoreMulti()], **SMOOTH)

    learn = both(cores, "fit", 1, 0.01, make=make, options=dict(sync_bn=True))
    assert_close(learn.xla_get_preds(with_decoded=True, num_cores=cores), learn.get_preds(with_decoded=True))


def test_unet_with_dice(cores, folder):
    def make(cores):
        target, ink = MaskBlock(["paper", "ink"]), lambda path: (np.array(Image.open(path)) > 100).astype(np.uint8)
        dls = images(folder, BS // cores, size=16, target=target, get_y=ink)
        return unet_learner(dls, thin, pretrained=False, metrics=[Dice(), DiceMulti()], opt_func=SGD)

    both(cores, "fit", 1, 0.01, make=make, options=dict(sync_bn=True))
