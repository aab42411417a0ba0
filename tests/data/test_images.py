"""The fast image path, beside fastai's own transforms under the same seed."""

from fastai.vision import augment
from helpers import *
from sklearn.datasets import load_sample_images

from fastai_xla.data import feed, images, sources, stock_transforms
from fastai_xla.data.transfer import prepare

PHOTOS = load_sample_images().images
PAD_MODES = [PadMode.Reflection, PadMode.Border, PadMode.Zeros]


def photo(i):
    "Crops of two photographs, in three sizes."
    height, width = [(75, 100), (100, 75), (160, 200)][i % 3]
    whole = Image.fromarray(PHOTOS[i % 2]).reduce(2)
    return np.array(whole)[i : i + height, 3 * i : 3 * i + width]


def smooth(i):
    "An image of the same size on which interpolation makes next to no error: any more is one of geometry."
    y, x = np.indices(photo(i).shape[:2])
    return (
        np.stack([128 + 100 * np.sin(x / 14 + i), 128 + 100 * np.cos(y / 14), 20 + (x + y) / 2], -1)
        .round()
        .astype(np.uint8)
    )


def loader(
    item_tfms, batch_tfms, get_x=photo, blocks=(ImageBlock, CategoryBlock), get_y=lambda i: i % 2, bs=8, **kwargs
):
    block = DataBlock(
        blocks,
        get_x=get_x,
        get_y=get_y,
        splitter=IndexSplitter(range(40, 48)),
        item_tfms=item_tfms,
        batch_tfms=batch_tfms,
        **kwargs,
    )
    return block.dataloaders(list(range(48)), bs=bs, num_workers=0)


def side_by_side(dls, seed=0):
    "A training batch from the fast path, as the step gets it; fastai's; and the fast path's source and host batch."
    dl, job = dls.train, sources.BatchJob(list(range(8)), seed)
    dl.before_iter()
    wanted = job.run(sources.source_of(dl))
    after = random.random(), torch.rand(1)
    host = job.run(source := images.ImageSource(dl))
    assert (random.random(), torch.rand(1)) == after  # the same number of draws
    found = prepare(host, None, noop).on_device(subclasses=True)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (type(ours), ours.shape, ours.dtype, vars(ours)) == (
            type(theirs),
            theirs.shape,
            theirs.dtype,
            vars(theirs),
        )
    return [TensorBase(t) for t in found], [TensorBase(t) for t in wanted], source, host


def levels_apart(dls, seed=0):
    "How far each pixel is from fastai's, in levels of 255, on a path that is fast from end to end."
    found, wanted, source, host = side_by_side(dls, seed)
    assert host[0].dtype == torch.uint8 and not source.costs
    return (found[0] - wanted[0]).abs() * 255


def squished(image):
    return lambda i: np.array(Image.fromarray(image(i)).resize((80, 64)))


WARPS = {
    "flip": partial(Flip, p=0.5),
    "dihedral": partial(Dihedral, p=1),
    "rotate": partial(Rotate, 180, p=1),
    "zoom": partial(Zoom, 0.3, 1.5, p=1),
    "warp": partial(Warp, 0.3, p=1),
}


@pytest.mark.parametrize("pad_mode", PAD_MODES)
@pytest.mark.parametrize("name", WARPS)
def test_one_warp_differs_by_rounding_alone(name, pad_mode):
    for options in (dict(), dict(size=(40, 56), align_corners=False), dict(size=12), dict(size=100, batch=True)):
        dls = loader(None, WARPS[name](pad_mode=pad_mode, **options), squished(photo))
        assert levels_apart(dls).max() < 0.51, options


@pytest.mark.parametrize(
    "make",
    [
        partial(RandomResizedCropGPU, (40, 56)),
        partial(Brightness, 0.6, p=1),
        partial(Contrast, 0.6, p=1),
        lambda: [Brightness(0.4), Contrast(0.4)],
        partial(Rotate, draw=list(range(0, 80, 10))),
    ],
)
def test_a_crop_or_lighting_differs_by_rounding_alone(make):
    assert levels_apart(loader(None, make(), squished(photo))).max() < 0.51


def recipes(pad_mode):
    return {
        "presizing": (Resize(92), aug_transforms(size=54, min_scale=0.75, pad_mode=pad_mode)),
        "averaged": (Resize(92), aug_transforms(size=45, min_scale=0.75, pad_mode=pad_mode)),
        "random crop": (RandomResizedCrop(64), aug_transforms(pad_mode=pad_mode)),
        "padded": (Resize((90, 110), "pad", pad_mode), aug_transforms(2, flip_vert=True, size=20, pad_mode=pad_mode)),
        "squished": (
            Resize(120, "squish"),
            [Rotate(45, p=1, pad_mode=pad_mode), Zoom(0.5, 0.9, p=1, pad_mode=pad_mode)],
        ),
    }


@pytest.mark.parametrize("pad_mode", PAD_MODES)
@pytest.mark.parametrize("name", recipes(None))
def test_joined_transforms_differ_by_interpolation(name, pad_mode):
    exact, real = (levels_apart(loader(*recipes(pad_mode)[name], image)) for image in (smooth, photo))
    assert real.mean() < 2.5
    assert exact.mean() < (2 if name in ("averaged", "padded") else 0.6)  # fastai's averaging moves pixels by a half


@full
@pytest.mark.parametrize(
    "item, options, mean, most",
    [(Resize(460), dict(size=224, min_scale=0.75), 1.55, 15), (RandomResizedCrop(224), {}, 0.85, 10)],
)
def test_the_books_recipes_at_full_size(item, options, mean, most):
    dls = loader(item, aug_transforms(**options), lambda i: PHOTOS[i % 2][i : i + 375, i : i + 500])
    apart = torch.cat([levels_apart(dls, seed) for seed in range(4)])
    assert apart.mean() < mean and apart.quantile(0.99) < most


def test_the_resize_joins_the_warp_and_only_then():
    assert side_by_side(loader(*recipes("zeros")["presizing"]))[2].joins
    for tfms in (None, Normalize.from_stats(*imagenet_stats), Normalize(0.5, 0.25), Normalize()):
        for block in (ImageBlock, ImageBlock(PILImageBW)):
            get_x = photo if block is ImageBlock else lambda i: photo(i)[..., 0]
            found, wanted, source, host = side_by_side(loader(Resize(92), tfms, get_x, (block, CategoryBlock)))
            assert host[0].dtype == torch.uint8 and not source.joins
            assert_close(found, wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize("pad_mode", PAD_MODES)
@pytest.mark.parametrize("name", recipes(None))
def test_a_mask_moves_with_its_image(name, pad_mode):
    blocks = ImageBlock, MaskBlock(list("abcd"))
    found, wanted, _, host = side_by_side(
        loader(*recipes(pad_mode)[name], photo, blocks, lambda i: photo(i)[..., 0] // 64)
    )
    assert host[0].dtype == torch.uint8
    assert (found[1] != wanted[1]).float().mean() < 1e-3  # where a pixel falls halfway between two


def test_points_and_boxes_are_fastais():
    points = dict(blocks=(ImageBlock, PointBlock), get_y=lambda i: tensor([[10.0 + i, 30], [50, 40]]))
    boxes = dict(
        blocks=(ImageBlock, BBoxBlock, BBoxLblBlock),
        get_y=[lambda i: [[20, 20, 50 + i % 9, 60]] * (1 + i % 2), lambda i: ["a"] * (1 + i % 2)],
        n_inp=1,
    )
    for targets in (points, boxes):
        found, wanted, source, _ = side_by_side(loader(Resize(92), aug_transforms(size=48), smooth, **targets))
        assert source.joins and (found[0] - wanted[0]).abs().mean() < 1 / 255
        assert_close(found[1:], wanted[1:], rtol=0, atol=0)


class Invert(Transform):
    def __init__(self, order):
        super().__init__(order=order)

    def encodes(self, x: TensorImage):
        return 255 - x // 2 if x.dtype == torch.uint8 else (1 - x) / 2


class OwnRotate(Rotate):
    def encodes(self, x: TensorImage):
        return x.flip(-2)


@pytest.mark.parametrize(
    "make, named, sends_bytes",
    [
        (lambda: Invert(0), ["Invert"], True),
        (lambda: Invert(20), ["Invert", "Flip", "Brightness"], False),
        (lambda: Invert(35), ["Invert", "Brightness"], False),
        (lambda: Invert(50), ["Invert"], False),
        (OwnRotate, ["OwnRotate", "Brightness"], False),
        (lambda: Rotate(p=1, draw=lambda x: 90 * x[:, 0, 0, 0].round()), ["Rotate", "Brightness"], False),
        (lambda: Rotate(mode="nearest"), ["Rotate", "Brightness"], False),
        (Saturation, ["Saturation"], False),
        (lambda: RandomErasing(p=1), ["RandomErasing"], False),
    ],
)
def test_any_other_transform_runs_in_its_place_and_is_named(make, named, sends_bytes):
    tfms = [Flip(p=1), make(), Brightness(p=1), Normalize(0.5, 1.0)]
    if make is Saturation:
        tfms[1:3] = tfms[2:0:-1]
    found, wanted, source, host = side_by_side(loader(None, tfms, squished(smooth)))
    assert [label.split("`")[1] for label in source.costs] == named
    assert (host[0].dtype == torch.uint8) == sends_bytes
    assert_close(found, wanted, rtol=0, atol=2 / 255)


def test_an_item_transform_of_the_users_is_named():
    def posterize(image: PILImage):
        return image.point(lambda level: level // 64 * 64)

    found, wanted, source, _ = side_by_side(loader([posterize, Resize(40)], Flip()))
    assert [label.split("`")[1] for label in source.costs] == ["posterize"]
    assert_close(found, wanted, rtol=0, atol=0.51 / 255)


@pytest.mark.parametrize(
    "owner, name, replacement",
    [
        (augment, "_grid_sample", lambda x, coords, **options: x.flip(-2)),
        (TensorImage, "affine_coord", lambda x, *args, **options: x.flip(-2)),
        (Flip, "_encode", lambda self, x, mode: x.flip(-2)),
        (augment._BrightnessLogit, "__call__", lambda self, x: x.flip(-2)),
        (Normalize, "__call__", lambda self, b, split_idx: (b[0].flip(-2), b[1])),
    ],
)
def test_a_patched_transform_runs_as_patched(monkeypatch, owner, name, replacement):
    dls = loader(None, [Flip(), Brightness(), Normalize(0.5, 1.0)], squished(smooth))
    monkeypatch.setattr(owner, name, replacement)
    found, wanted, source, _ = side_by_side(dls)
    assert any("patched" in label for label in source.costs)
    assert_close(found, wanted, rtol=0, atol=1 / 255)


def test_this_fastais_transforms_are_known():
    sized = (Resize, RandomResizedCrop, RandomResizedCropGPU)
    tfms = [cls(8) if cls in sized else cls() for cls in stock_transforms.ROLES if cls is not LightingTfm]
    assert not any(map(stock_transforms.objection, [*tfms, *pickle.loads(pickle.dumps(aug_transforms()))]))


@pytest.mark.parametrize(
    "cpus, chips, asked, count",
    [(2, 1, 2, 2), (2, 8, 2, 1), (24, 1, 16, 23), (224, 8, 16, 27), (224, 8, 4, 4), (224, 8, 0, 1), (8, 2, 16, 4)],
)
def test_the_cores_share_the_cpus(monkeypatch, cpus, chips, asked, count):
    dl = loader(Resize(8), None).train
    dl.fake_l.num_workers = asked
    monkeypatch.setattr(feed.joblib, "cpu_count", lambda: cpus)
    assert feed.process_count(sources.source_of(dl), chips) == count


@pytest.mark.parametrize(
    "chips, batches, shards, count", [(8, 3, 1, 1), (8, 20, 1, 10), (8, 500, 1, 27), (1, 20, 8, 20)]
)
def test_few_batches_get_few_processes(monkeypatch, chips, batches, shards, count):
    dl = loader(Resize(8), None).train
    dl.fake_l.num_workers = 16
    monkeypatch.setattr(feed.joblib, "cpu_count", lambda: 224)
    assert feed.process_count(sources.source_of(dl), chips, batches, shards) == count


def image_learner(cores, *more):
    set_seed(0)
    dls = loader(Resize(24), [*aug_transforms(size=12), *more, Normalize.from_stats(*imagenet_stats)], bs=4 // cores)
    return Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(432, 2)), metrics=accuracy)


class FirstBatch(Callback):
    order = -20  # before fastai casts to plain tensors

    def before_batch(self):
        if self.training and not self.iter:
            self.kind, self.images = type(self.x), TensorBase(self.x).cpu()


def test_a_fit_replays_on_bytes_and_validates_as_fastai(cores):
    learn, plain = image_learner(cores), image_learner(cores)
    state = sources.shuffle_state(learn.dls.train)
    for each, fast in ((learn, True), (plain, False)):
        set_seed(0)
        sources.set_shuffle_state(each.dls.train, state)
        each.xla_fit(1, 1e-4, num_cores=cores, fast_images=fast)
    report = learn.xla_report()
    assert report.replayed >= 7 and not (report.traced_because or report.fallbacks or report.notes), report
    assert_close(tensor(learn.recorder.losses), tensor(plain.recorder.losses), rtol=0, atol=0.02)
    assert_close(tensor(learn.recorder.values[-1][1:]), tensor(learn.validate()))


def test_a_callback_sees_normalized_floats_and_the_report_names_a_transform(cores):
    seen = {}
    for fast in (True, False):
        learn = image_learner(cores, Invert(0))
        learn.xla_fit(1, cbs=(cb := FirstBatch()), num_cores=cores, fast_images=fast, steps_per_epoch=3)
        seen[fast] = cb.images
        notes = [n for n in learn.xla_report().notes if re.match(r"`Invert` runs as .* \d\.\d\d ms of CPU", n)]
        assert cb.kind is TensorImage and len(notes) == fast and len(learn.recorder.lrs) == 3
    assert_close(seen[True], seen[False], rtol=0, atol=2 / 255 / 0.224)
