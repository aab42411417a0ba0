"""`to_xla`. It starts XLA for good, so each layout has a process of its own, which runs all the checks."""

from helpers import *

CHECKS = """
from helpers import *

cores = int(os.environ["CORES"])
x, y = digits()


def make():
    set_seed(0)
    pixels = (x * 255).byte().view(-1, 8, 8).numpy()
    items = L(Path(f"{y[i]}/{i}.png") for i in range(20 * BS + 70))
    for path, image in zip(items, pixels):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path)
    blocks = ImageBlock(PILImageBW), CategoryBlock
    block = DataBlock(blocks, get_y=parent_label, splitter=IndexSplitter(range(70)))
    dls = block.dataloaders(items, bs=BS, num_workers=0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 10))
    return Learner(dls, model, metrics=[accuracy, F1Score(average="macro")])


plain = make()
suggested = plain.lr_find(num_it=30, show_plot=False)
plain.fit_one_cycle(2, 1e-2)
plain.fit(1)

worker = make().xla_run(lambda learn: os.getpid())
learn = make()
weight = learn.model[1].weight
assert learn.to_xla(cores).to_xla() is learn and weight.device.type == "xla" and not is_running(worker)
assert learn.lr_find(num_it=30, show_plot=False) == pytest.approx(suggested)
learn.fit_one_cycle(2, 1e-2, cbs=(seen := Counts()))
report, second = learn.xla_report(), seen.passes[1]
assert (second.compiles, second.graphs) == (0, 20) and second.reads <= reads_in_a_pass(20, 1), second
assert report.cores == cores and report.replayed >= 36, report
learn.fit(1)

assert_close(learn.get_preds(), plain.get_preds(), **WEIGHTS)
(label, _, probabilities), (wanted, _, theirs) = (each.predict(plain.dls.valid.items[0]) for each in (learn, plain))
assert label == wanted
assert_close(probabilities, theirs, **WEIGHTS)
learn.show_results(max_n=2)
learn.save("saved")
learn.export()
assert b"fastai_xla" not in Path("export.pkl").read_bytes() and weight.device.type == "xla"
assert_same_weights(make().load("saved"), plain)
assert_same_weights(load_learner("export.pkl"), plain)
learn.load("saved")

with pytest.raises(RuntimeError, match="from_xla"):
    learn.xla_fit(1)
with pytest.raises(RuntimeError, match="Restart the kernel"):
    make().to_xla(cores + 1)
assert learn.from_xla().from_xla() is learn and weight.is_cpu and type(learn) is Learner
assert_same_weights(learn, plain)
assert_close(learn.opt.state_dict(), plain.opt.state_dict(), **WEIGHTS)
assert_close(tensor(learn.xla_validate(num_cores=2)), tensor(plain.validate()), **WEIGHTS)
learn.fit(1)

import test_replacing
import test_shard

test_replacing.check_cells_after_to_xla(cores)
plain, learn = test_shard.odd(), test_shard.odd().to_xla(shard=True)
for each in (plain, learn):
    each.fit_one_cycle(2)
assert cores == 1 or max(test_shard.shares(learn)) <= 1.15 / cores
assert_same_training(learn.from_xla(), plain)
"""


@pytest.mark.parametrize("devices", [8, *in_full(1)])
def test_the_plain_methods_on_xla(devices):
    out = run_script(CHECKS, CORES=str(devices), MPLBACKEND="Agg")
    assert f"Running on {devices} XLA:CPU" in out


@full
def test_a_compile_that_a_read_starts_shows_on_the_bar():
    run_script("""
        from helpers import *

        def read_slowly(cb):
            length, seconds = 200, 0
            while cb.iter == 1 and seconds < 3:
                total = Unrolled(length)(cb.pred.detach()[:4, :4] * 0 + 1).sum()  # the host cannot know it
                began = time.monotonic()
                assert total.item() == 16
                length, seconds = length * 3 // 2, time.monotonic() - began

        Path("armed").touch()
        sys.stdout = terminal = io.StringIO()
        terminal.isatty = lambda: True
        learner(dls=dict(valid=BS)).to_xla().fit(1, cbs=Callback(after_batch=read_slowly))
        assert re.search(r"Epoch 1/1[^\\r]*compiling 00:01", terminal.getvalue()), terminal.getvalue()
    """)
