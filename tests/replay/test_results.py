"""A step returns nothing large that nobody reads."""

from helpers import *


class Sizes(Callback):
    "Its code names neither the batch nor the prediction."

    items = 0

    def after_batch(self):
        self.items += len(self.y)


class ReadsInputs(Callback):
    def after_batch(self):
        self.seen = self.x.mean().item()


class ReadsAtTheEnd(Callback):
    def after_train(self):
        self.seen = self.pred.mean().item()


class HandsOnTheLearner(Callback):
    "It is fastai's code that reads the prediction."

    def before_fit(self):
        self.metric = AvgMetric(lambda scores, _: scores.mean())
        self.metric.reset()

    def after_batch(self):
        self.metric.accumulate(self.learn)
        self.seen = float(self.metric.value)


class HandsOnItself(HandsOnTheLearner):
    def after_batch(self):
        self.metric.accumulate(self)
        self.seen = float(self.metric.value)


def images(cores, cbs):
    "Its batch, as floats, has 1.2 MB, and so has its prediction."
    pixels = np.random.default_rng(0).integers(0, 256, (12, 224, 224, 3), np.uint8)
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=lambda i: pixels[i],
        get_y=lambda i: i % 2,
        splitter=IndexSplitter([10, 11]),
        batch_tfms=Normalize.from_stats(*imagenet_stats),
    )
    set_seed(0)
    dls = block.dataloaders(list(range(12)), bs=2, num_workers=0)
    return Learner(dls, nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten()), CrossEntropyLossFlat(), cbs=cbs)


def large_results(learn):
    found = set()

    def around(inputs, run):
        assert torch.uint8 in {t.dtype for t in inputs}
        outputs = run()
        found.add(tuple(sorted(t.ndim for t in outputs if t.nbytes > 2**20)))
        return outputs

    fit_around_graphs(learn, around)
    return found


@on(1)
@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize(
    "make, returned",
    [(Sizes, ()), (ReadsInputs, (4,)), (ReadsAtTheEnd, (2,)), (HandsOnTheLearner, (2, 4)), (HandsOnItself, (2, 4))],
)
def test_the_converted_batch_and_the_prediction_are_returned_only_to_a_reader(cores, make, returned):
    images(cores, theirs := make()).fit(1)
    learn = images(cores, ours := make())
    assert learn.xla_run(large_results, num_cores=cores) == {returned} and learn.xla_report().replayed >= 4
    assert vars(ours).get("seen", 0) == pytest.approx(vars(theirs).get("seen", 0), abs=1e-4)
