"""Training and predicting from datasets that can only be iterated."""

import json
from collections import Counter

import datasets
import webdataset
from helpers import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, get_worker_info

from fastai_xla.data import sources, streams
from fastai_xla.data.batches import Loaders

datasets.config.HF_HUB_OFFLINE = True  # or `load_dataset` reports each use
pytestmark = pytest.mark.filterwarnings("ignore:Every step waits")  # `Steps` reads the targets
SIZE = 4  # the batch size on each core


def log(number):
    "Note that item `number` was read, from whichever process."
    with open("reads", "a") as file:
        print(number, file=file)
    return tensor([number / 100]), tensor([float(number)])


def reads():
    found = Counter(map(int, Path("reads").read_text().split()))
    Path("reads").unlink()
    return found


class Numbers(IterableDataset):
    "A plain generator."

    def __init__(self, count=50):
        self.count = count

    def __iter__(self):
        yield from map(log, self.order())

    def order(self):
        return range(self.count)


class Sized(Numbers):
    def __len__(self):
        return 50


class Shards(Numbers):
    "Splits itself as PyTorch's manual says, into shares of very different sizes."

    def order(self):
        shards, info = [range(41), range(41, 50)], get_worker_info()
        return [n for shard in (shards[info.id :: info.num_workers] if info else shards) for n in shard]


class Reshuffled(Sized):
    epoch = 0

    def order(self):
        self.epoch += 1
        return random.Random(self.epoch).sample(range(50), 50)


class Pairs(IterableDataset):
    "The wrapper that turns a library's records into pairs."

    def __init__(self, records, key):
        self.records, self.key = records, key

    def __iter__(self):
        return (log(record[self.key]) for record in self.records)


PARTS = [range(21), range(21, 30), range(30, 50)]


def hugging_face():
    for i, part in enumerate(PARTS):
        Path(f"{i}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in part))
    files = [str(Path(f"{i}.jsonl").resolve()) for i in range(3)]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir="cache")


def web(parts=PARTS, **options):
    for i, part in enumerate(parts):
        with webdataset.TarWriter(f"{i}.tar") as shard:
            for n in part:
                shard.write({"__key__": str(n), "cls": n})
    urls = [str(Path(f"{i}.tar").resolve()) for i in range(len(parts))]
    return Pairs(webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=None, **options).decode(), "cls")


class Steps(Callback):
    "The items of each step of each epoch, on all cores."

    def before_fit(self):
        self.epochs = []

    def before_train(self):
        self.mine = []

    def before_batch(self):
        if self.training:
            self.mine.append(self.y.cpu().flatten().int().tolist())

    def after_train(self):
        step = getattr(self.learn, "_xla_step", None)
        by_core = step.replica.exchange("the test", self.mine) if step else [self.mine]
        self.epochs.append([sum(parts, []) for parts in zip(*by_core, strict=True)])


def streaming(dataset, bs=SIZE, kind=TorchLoader, **kwargs):
    set_seed(0)
    valid = DataLoader([(tensor([0.0]), tensor([0.0]))], bs=1)
    return Learner(DataLoaders(kind(dataset, batch_size=bs, **kwargs), valid), nn.Linear(1, 1), mse, cbs=Steps())


def one_cycle(steps, epochs=2):
    "The rates of plain fastai for epochs of `steps`."
    learn = streaming([(tensor([0.0]), tensor([0.0]))] * steps, 1)
    learn.fit_one_cycle(epochs)
    return learn.recorder.lrs


def assert_each_once(epoch, count):
    items = sum(epoch, [])
    assert len(set(items)) == len(items) == count


SOURCES = {
    "generator": Numbers,
    "uneven shares": Shards,
    "Hugging Face": lambda: Pairs(hugging_face(), "n"),
    "WebDataset": web,
    "one shard": lambda: web([range(50)]),
    "WebDataset that does not split": lambda: web(workersplitter=None),
}


@on(2, full=[1, "2 processes", 8])
@pytest.mark.parametrize("name", SOURCES)
def test_each_item_is_read_once_and_the_schedule_is_whole(cores, name):
    learn, steps = streaming(SOURCES[name]()), 50 // (SIZE * cores)
    learn.xla_fit_one_cycle(2, num_cores=cores, steps_per_epoch=steps)
    assert reads() == dict.fromkeys(range(50), 2)
    for epoch in learn.steps.epochs:
        assert_each_once(epoch, steps * SIZE * cores)
    assert learn.recorder.lrs == one_cycle(steps)
    read_whole = any("Core 0 reads" in note for note in learn.xla_report().notes)
    assert read_whole == (cores > 1 and name in ("generator", "WebDataset that does not split"))


def test_the_items_left_over_in_each_share_make_batches(cores):
    class Two(Sized):
        def order(self):
            return [range(27), range(27, 50)][get_worker_info().id % get_worker_info().num_workers]

    learn = streaming(Two(), 6, DataLoader)
    learn.xla_fit(1, num_cores=cores)  # 4 and 3 whole batches, and 3 and 5 items
    assert_each_once(learn.steps.epochs[0], 48)


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
def test_a_stream_that_counts_its_epochs_trains_as_in_fastai(cores, kind):
    plain, learn = streaming(Reshuffled(), SIZE * cores, kind, drop_last=True), streaming(Reshuffled(), SIZE, kind)
    for _ in range(2):  # the count comes back from a call
        plain.fit_one_cycle(2)
        learn.xla_fit_one_cycle(2, num_cores=cores)
        assert learn.steps.epochs == plain.steps.epochs and learn.steps.epochs[0] != learn.steps.epochs[1]
    assert_same_training(learn, plain)


def test_a_shuffled_hugging_face_stream_gets_each_epoch(cores):
    learn = streaming(Pairs(shuffled := hugging_face().shuffle(0, buffer_size=10), "n"))
    learn.xla_fit(2, num_cores=cores, steps_per_epoch=6)
    assert learn.steps.epochs[0] != learn.steps.epochs[1] and shuffled.epoch == 2
    assert_each_once(learn.steps.epochs[1], 48)


def test_skip_never_lets_the_validation_items_in(cores):
    learn = streaming(Pairs(hugging_face().skip(10).shuffle(0, buffer_size=10), "n"))
    learn.xla_fit(2, num_cores=cores, steps_per_epoch=5)
    assert all(sorted(sum(epoch, [])) == list(range(10, 50)) for epoch in learn.steps.epochs)


def test_a_stream_is_not_split_where_that_would_change_its_items():
    class Rest(Pairs):
        def __iter__(self):
            return (record for i, record in enumerate(self.records) if i % 10)

    def reason(dataset):
        return streams.reason_not_to_split(sources.source_of(TorchLoader(dataset, SIZE)))

    assert "`Rest` counts its items" in reason(Rest(hugging_face(), "n"))
    assert "`slice`" in reason(web().records.slice(10, None))
    assert "chains" in reason(Shards() + Numbers())
    assert reason(Shards() + Shards()) is None


def test_a_stream_of_images_takes_the_fast_path(cores):
    class Pictures(Numbers):
        def __iter__(self):
            return ((PILImage.create(np.full((6, 6, 3), 5 * n, np.uint8)), tensor([float(n)])) for n in range(50))

    class Check(Callback):
        def before_batch(self):
            if self.training:
                assert self.learn._xla_step.now.batch.host[0].dtype == torch.uint8
                assert_close(TensorBase(self.x).cpu().mean((1, 2, 3)) * 51, self.y.cpu()[:, 0], check_stride=False)

    tfms = dict(after_item=Pipeline(ToTensor()), after_batch=Pipeline([IntToFloatTensor(), Flip()]))
    learn = streaming(Pictures(), SIZE, DataLoader, n=16, **tfms)
    learn.dls.loaders[1] = [(torch.zeros(1, 3, 6, 6), torch.zeros(1, 1))]
    learn.model = nn.Sequential(nn.Flatten(), nn.Linear(108, 1))
    learn.xla_fit(1, cbs=Check(), num_cores=cores)
    assert learn.steps.epochs == [[list(range(8)), list(range(8, 16))]]


def test_a_stream_that_ends_early_warns_and_later_epochs_are_whole(cores, capsys):
    learn = streaming(Shards())
    learn.xla_fit_one_cycle(2, num_cores=cores, steps_per_epoch=9)
    assert "UserWarning: The training stream ended after 6 of 9 steps" in capsys.readouterr().err
    assert learn.recorder.lrs[6:] == one_cycle(6)[6:]


def test_an_endless_stream_takes_the_steps_given(cores):
    learn = streaming(Numbers(10**9))
    learn.xla_fit_one_cycle(2, num_cores=cores, steps_per_epoch=3)
    assert learn.recorder.lrs == one_cycle(3) and max(reads()) < 10**4
    assert any("more than 3 steps" in note for note in learn.xla_report().notes)
    learn.xla_lr_find(num_it=8, stop_div=False, suggest_funcs=None, show_plot=False, num_cores=cores, steps_per_epoch=3)
    assert len(learn.recorder.lrs) == 8


def test_the_steps_must_be_known_and_possible():
    with pytest.raises(TypeError, match="has no length.*`steps_per_epoch`"):
        streaming(Numbers()).xla_fit(1, num_cores=2)
    with pytest.raises(ValueError, match="`steps_per_epoch` is 7, but the training set fills 6 steps"):
        streaming(Sized()).xla_fit(1, num_cores=2, steps_per_epoch=7)
    with pytest.raises(ValueError, match="whole number"):
        streaming(Numbers()).xla_fit(1, num_cores=2, steps_per_epoch=2.5)


@on(2, full=["2 processes", 8])
@pytest.mark.parametrize("count", [50, 64, 68])
def test_predictions_are_in_order(cores, count):
    class Known(Numbers):
        def __len__(self):
            return self.count

    learn, dl = streaming(Sized()), TorchLoader(Known(count), SIZE)
    found = learn.xla_get_preds(dl=dl, num_cores=cores)
    assert reads() == dict.fromkeys(range(count), 1)
    assert_close(found, learn.get_preds(dl=dl))


@pytest.mark.filterwarnings("error")
def test_validation_needs_no_length(cores):
    class Known(Shards):
        def __len__(self):
            return 50

    learn = streaming(Sized())
    found = learn.xla_validate(dl=TorchLoader(Shards(), SIZE), num_cores=cores)
    assert_close(tensor(found), tensor(learn.validate(dl=TorchLoader(Known(), SIZE))))


@pytest.mark.parametrize("stream", [True, False])
def test_a_plan_skips_its_first_steps(cores, stream):
    class Indexed(list):
        def __getitem__(self, i):
            return log(i)

    def targets(learn):
        loaders, dl = Loaders(replica := learn._xla_step.replica, lambda *args: None, True), learn.dls.train
        with loaders.widened(dl) as wide:
            plan = loaders.plan(dl, True, wide, everything=False)
            plan.skip(2)
            with loaders.batches(plan) as batches, replica.waiting("data"):
                firsts = [int(batch.host[1][0]) for batch in batches]
        loaders.close()
        return plan.first, plan.rounds, firsts

    learn = streaming(Sized() if stream else Indexed(range(50)))
    assert learn.xla_run(targets, num_cores=cores) == (2, 6, [16, 24, 32, 40])
    assert min(reads()) == (0 if stream else 16)


def test_the_count_of_epochs_is_part_of_the_shuffle_state():
    dl = TorchLoader(Pairs(shuffled := hugging_face().shuffle(0), "n"), SIZE)
    shuffled.set_epoch(3)
    state = sources.shuffle_state(dl)
    shuffled.set_epoch(0)
    sources.set_shuffle_state(dl, state)
    assert shuffled.epoch == 3


@full
def test_a_bad_record_is_named(cores):
    class Broken(Sized):
        def order(self):
            return (n // (n != 17) for n in range(50))

    with pytest.raises(XLAWorkerError, match="^Core 0 failed with .*Item 17 of the stream could not be loaded: Zero"):
        streaming(Broken()).xla_fit(1, num_cores=cores)


@full
def test_memory_stays_flat_at_ten_times_the_data(cores):
    class Large(Numbers):
        def __iter__(self):
            return ((torch.ones(2**14), torch.ones(1)) for _ in range(self.count))

    def peak(learn, steps):
        learn.dls.train.dataset.count, me, sizes = steps * SIZE * cores, psutil.Process(), []
        learn.dls.train.n = learn.dls.train.dataset.count
        learn.fit(
            1,
            0,
            cbs=Callback(
                after_batch=lambda cb: (
                    cb.iter % 20 or sizes.append(sum(p.memory_info().rss for p in [me, *me.children()]))
                )
            ),
        )
        return max(sizes)

    learn = streaming(Large(), SIZE, DataLoader, n=8).remove_cb(Steps)
    learn.model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1))
    _, small, large = learn.xla_run(lambda learn: [peak(learn, n) for n in (100, 100, 1000)], num_cores=cores)
    assert large - small < 50 * 2**20  # the larger stream is 450 MB more
