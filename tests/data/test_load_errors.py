"""A failure while loading names the item and its file first."""

from helpers import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from fastai_xla.data.errors import LoadError
from fastai_xla.data.sources import source_of


@pytest.fixture
def files():
    paths = [Path(f"images/{i // 12}/{i:02}.jpg").resolve() for i in range(24)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(i).integers(0, 255, (32, 32, 3), np.uint8)).save(path)
    return paths


def truncate(path):
    path.write_bytes(path.read_bytes()[:900])


def from_files(files, **kwargs):
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=IndexSplitter([22, 23]), **kwargs)
    return block.dataloaders(files, bs=2)


def from_frame(files):
    frame = pd.DataFrame({"name": [f"{p.parent.name}/{p.stem}" for p in files], "label": "a"})
    return ImageDataLoaders.from_df(
        frame.assign(valid=frame.index > 21), Path("images").resolve(), suff=".jpg", valid_col="valid", bs=2
    ).train


def from_folder(files):
    return TorchLoader(Subset(ImageFolder(files[0].parent.parent, to_tensor), range(22)), 2)


def first_line(dl, idxs):
    with pytest.raises(LoadError) as caught:
        source_of(dl).load(idxs)
    return str(caught.value).splitlines()[0]


@pytest.mark.parametrize("make", [lambda files: from_files(files).train, from_frame, from_folder])
@pytest.mark.parametrize(
    "spoil, cause",
    [
        (truncate, "truncated"),
        (Path.unlink, "FileNotFound"),
        (lambda path: Image.new("RGB", (9, 9)).save(path), "size"),
    ],
)
def test_each_loader_names_the_item(files, make, spoil, cause):
    dl = make(files)
    spoil(files[5])
    line = first_line(dl, [4, 5, 6])
    named = "Item 5 could" if make is from_frame and cause == "size" else f"Item 5 ({files[5]}) could"
    assert line.startswith(named) and cause in line


def test_a_batch_transform_names_the_batch(files):
    dl = from_files(files).train
    dl.after_batch = lambda batch: 1 / 0
    assert first_line(dl, [4, 5, 6, 7]).startswith(f"The batch of items 4 ({files[4]}), 5 ({files[5]}), 6 (")


@full
@pytest.mark.parametrize("bad, index", [(5, 5), (23, 1)], ids=["in a loader process", "on the core"])
def test_a_truncated_image_in_a_fit(cores, files, bad, index):
    learn = Learner(from_files(files), nn.Sequential(nn.Flatten(), nn.Linear(3072, 2)))
    truncate(files[bad])
    with pytest.raises(XLAWorkerError) as caught:
        learn.xla_fit(2, num_cores=cores)
    lines = str(caught.value).splitlines()
    assert f"Item {index} ({files[bad]}) could not be loaded: OSError: image file is truncated" in lines[0]
    assert len(lines) < 12
