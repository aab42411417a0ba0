"""A run that is stopped, and made again with a new learner, ends as the unbroken run does."""

import contextlib
import json
import resource
import shutil
import signal
from collections import deque

import process_layout
from sessions import *
from torch.utils.data import IterableDataset

from fastai_xla.checkpoints import folder, plain


class Seen(Callback):
    "A user's callback with state, some of it a core's own."

    run_valid = False

    def before_fit(self):
        self.targets, self.epochs = [], 0

    def before_epoch(self):
        self.epochs += 1

    def after_loss(self):
        self.targets.append(int(self.y.sum()))


def in_sessions(cores, make, fit, stops, cbs=list):
    "Run `fit(learn, cbs)` whole, and then stopping at each of `stops` with a new learner. Returns both results."
    whole = make(cores, path="whole")
    fit(whole, [*cbs(), StopAt()])
    for session, stop in enumerate([*stops, ()]):
        learn, resume = make(cores), XLAResume("run", 0, 1e6)
        if session:  # nothing may depend on the new kernel's own weights or generators
            set_seed(session)
            learn.dls.train.rng = random.Random(session)
            learn.model[-1].weight.data.normal_()
        fit(learn, [*cbs(), StopAt(*stop), resume])
        assert resume.stopped == bool(stop)
        assert not stop or position()[1:3] == stop[:2]
    return learn, whole


@on(2, full=(1, "2 processes"))
def test_everything_goes_on_from_the_same_step(cores, capsys):
    seen = []

    def make(cores, **kwargs):
        learn = learner(cores, noisy, metrics=[accuracy, F1Score(average="macro")], **kwargs)
        learn.recorder.train_metrics = True
        return learn

    def cbs():
        seen.append(Seen())
        trackers = SaveModelCallback(), EarlyStoppingCallback(patience=5)
        return [seen[-1], GradientAccumulation(4 * BS), CSVLogger(), *trackers]

    def fit(learn, cbs):
        learn.path.mkdir(exist_ok=True)
        learn.xla_fit_one_cycle(3, cbs=cbs, num_cores=cores)

    learn, whole = in_sessions(cores, make, fit, [(0, 3), (1, 6), (2, 1)], cbs)
    assert_same_run(learn, whole)
    assert (seen[-1].targets, seen[-1].epochs) == (seen[0].targets, 3)
    assert learn.recorder.hps == whole.recorder.hps
    logs = [pd.read_csv(path).drop(columns="time") for path in ("history.csv", "whole/history.csv")]
    pd.testing.assert_frame_equal(*logs, atol=1e-6)
    output = capsys.readouterr().out
    assert "at step 3 of epoch 0" in output and "run the same cell again" in output
    assert "Going on from step 1 of epoch 2" in output and "does not save" not in output

    before, again = files(RUN), make(cores, seed=1)
    Path("models/model.pth").unlink()
    fit(again, [*cbs(), StopAt(), XLAResume("run"), Callback(before_batch=lambda cb: 1 / 0)])
    assert_same_run(again, whole)
    assert files(RUN) == before and "nothing is trained" in capsys.readouterr().out


@pytest.mark.full
def test_both_phases_of_fine_tune(cores):
    make = partial(learner, model=noisy, splitter=halves)
    learn, whole = in_sessions(
        cores, make, lambda learn, cbs: learn.xla_fine_tune(2, cbs=cbs, num_cores=cores), [(0, 2, 1), (1, 3, 2)]
    )
    assert_same_run(learn, whole)
    assert not (RUN / "frozen.pth").exists()
    assert_same_weights(make(cores, seed=1).load("run/model"), whole, 1e-6)


@pytest.mark.parametrize(
    "method, args, opt_func, cb",
    [
        ("fit", (2,), ranger, MixUp),
        pytest.param("fit_flat_cos", (2,), partial(OptimWrapper, opt=torch.optim.AdamW), ReduceLROnPlateau, marks=full),
        pytest.param("fit_sgdr", (2, 1), SGD, GradientClip, marks=full),
    ],
)
def test_other_methods_and_optimizers(cores, method, args, opt_func, cb):
    def fit(learn, cbs):
        getattr(learn, f"xla_{method}")(*args, cbs=cbs, num_cores=cores)

    assert_same_run(*in_sessions(cores, partial(learner, opt_func=opt_func), fit, [(1, 2)], lambda: [cb()]))


class Shuffling(IterableDataset):
    def __init__(self):
        self.items, self.epoch = list(zip(*(column[:200] for column in digits()), strict=True)), 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self.items, len(self.items)))


@pytest.mark.full
def test_a_stream(cores):
    def make(cores, **kwargs):
        learn = learner(cores, **kwargs)
        learn.dls.loaders[0] = DataLoader(Shuffling(), bs=BS // cores, indexed=False)
        return learn

    def fit(learn, cbs):
        learn.xla_fit_one_cycle(3, cbs=cbs, num_cores=cores, steps_per_epoch=5)

    assert_same_run(*in_sessions(cores, make, fit, [(1, 2), (1, 5)]))


def test_the_same_learner_goes_on_with_a_stream(cores):
    def make():
        learn = learner(cores)
        learn.dls.loaders[0] = DataLoader(Shuffling(), bs=BS // cores, indexed=False, n=200)
        return learn

    (whole := make()).xla_fit(1, num_cores=cores)
    learn, resume = make(), XLAResume("run", stop_after=0)
    learn.xla_fit(1, cbs=resume, num_cores=cores)
    resume.stop_after = None
    learn.xla_fit(1, cbs=resume, num_cores=cores)
    assert_same_run(learn, whole)


@full
def test_a_language_model(cores):
    from fastai.text.all import AWD_LSTM, LMDataLoader, get_language_model, rnn_cbs

    def make(cores, **kwargs):
        set_seed(0)
        texts = [torch.randint(20, (30 + i,)) for i in range(12)]
        dls = DataLoaders(*(LMDataLoader(texts, bs=2, seq_len=16, shuffle=train) for train in (True, False)))
        drops = dict(output_p=0.1, hidden_p=0.1, input_p=0.1, embed_p=0.1, weight_p=0.1)
        config = dict(emb_sz=4, n_hid=4, n_layers=1, pad_token=1, tie_weights=True, out_bias=True, **drops)
        model = get_language_model(AWD_LSTM, 20, config)
        return Learner(dls, model, CrossEntropyLossFlat(), cbs=rnn_cbs(2, 1), **kwargs)

    def fit(*cbs):
        (learn := make(cores)).xla_fit_one_cycle(2, cbs=cbs, num_cores=cores)
        return learn

    whole = fit(StopAt())
    fit(XLAResume("run", 0, 1e6), StopAt(1, 3))
    assert position() == (0, 1, 3, False)
    assert_same_run(fit(XLAResume("run"), StopAt()), whole)


class FirstCoreCounts(Callback):
    run_valid = False

    def __init__(self):
        self.count = 0

    def after_loss(self):
        self.count += rank() == 0
        assert self.count == (0 if rank() else self.train_iter + 1)


class Recurrent(Module):
    "Carries a state from batch to batch, as a language model does."

    def __init__(self):
        self.reset()

    def reset(self):
        self.hidden = None

    def forward(self, x):
        if self.training:
            x = x if self.hidden is None else x + self.hidden / 2
            self.hidden = x.detach()
        return x


def test_each_core_has_its_own_state(cores):
    def fit(learn, cbs):
        learn.xla_fit(1, cbs=cbs, num_cores=cores)

    assert_same_run(
        *in_sessions(
            cores, partial(learner, model=lambda: mlp(Recurrent())), fit, [(0, 3)], lambda: [FirstCoreCounts()]
        )
    )


class Logged(TensorDataset):
    def __getitem__(self, i):
        with open("loaded", "a") as log:
            print(i, file=log)
        return super().__getitem__(i)


def test_seen_items_are_not_loaded_and_steps_stay_replayed(cores):
    def fit(*cbs):
        learn = learner(cores, dls=dict(train=40 * BS))
        learn.dls.train.dataset.__class__ = Logged

        def run(learn):
            learn.fit(1, cbs=cbs)
            stats = learn._xla_step.replica.stats
            return stats.steps, stats.replayed, dict(stats.traced_because)

        return learn.xla_run(run, num_cores=cores)

    fit(XLAResume("run", stop_after=0))
    assert position() == (0, 0, 1, False)  # every call gets somewhere
    fit(XLAResume("run", 0, 1e6), StopAt(0, 20))
    Path("loaded").unlink()
    steps, replayed, reasons = fit(XLAResume("run", 0, 1e6))
    assert len(Path("loaded").read_text().split()) == 20 * BS
    assert steps["training"] == 20 and replayed >= 18 and not reasons


def test_frozen_weights_are_written_once(cores):
    def fit(seed, *cbs):
        learn = learner(cores, splitter=halves, seed=seed)
        learn.freeze()
        learn.xla_fit(3, cbs=[*cbs], num_cores=cores)
        return learn

    whole = fit(0)
    fit(0, XLAResume("run", 0, 1e6), StopAt(1, 2))
    written = (RUN / "frozen.pth").stat()
    assert_same_run(fit(1, XLAResume("run", 0, 1e6)), whole)
    assert (RUN / "frozen.pth").stat().st_mtime_ns == written.st_mtime_ns
    assert list(torch.load(RUN / "model.pth", weights_only=False)["model"]) == ["2.weight", "2.bias"]
    learn = learner(splitter=halves, seed=1)
    learn.load("run/frozen", strict=False, with_opt=False).load("run/model", strict=False)
    assert_same_weights(learn, whole, 1e-6)
    os.truncate(RUN / "frozen.pth", 100)
    assert_same_run(fit(0, XLAResume("run")), whole)  # this learner has them already


def test_refusals_leave_everything_untouched(cores):
    learner(cores).xla_fit_one_cycle(2, cbs=[XLAResume("run", stop_after=0), CSVLogger()], num_cores=cores)
    Path("file").touch()
    before, never = files("."), Callback(before_fit=lambda cb: 1 / 0)
    for text, learn, args, resume in [
        ("`2.weight` is [10, 16] there, and [11, 16] here", learner(cores, partial(mlp, outputs=11)), (2,), None),
        ("training set is 200 items there, and 199 items here", learner(cores, dls=dict(train=199)), (2,), None),
        ("total batch is 32 items there, and 16 items here", learner(2 * cores), (2,), None),
        ("number of epochs is 2 there, and 3 here", learner(cores), (3,), None),
        ("the schedule of `lr` is 0.0004, ", learner(cores), (2, 0.02), None),
        ("cannot write to", learner(cores), (2,), XLAResume(Path("file/run").resolve())),
        ("which has no checkpoint", learner(cores), (2,), XLAResume("new", read_from="typo")),
    ]:
        assert text in failure(learn, cores, *args, cbs=[resume or XLAResume("run"), CSVLogger(), never])
    assert files(".") == before


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_damage_and_code_in_a_checkpoint(cores, capsys):
    whole = learner(cores)
    whole.xla_fit_one_cycle(2, cbs=XLAResume("whole"), num_cores=cores)
    shutil.copytree("models/whole", RUN)
    os.truncate(RUN / "model.pth", 1000)
    learn = learner(cores, seed=1)
    learn.xla_fit_one_cycle(2, cbs=XLAResume("run"), num_cores=cores)
    assert_same_run(learn, whole)
    assert "model.pth is damaged" in capsys.readouterr().out

    manifest = folder.newest([RUN])[0].manifest
    torch.save(Touches(), RUN / manifest.state)
    content = json.loads((path := RUN / f"{manifest.number}.json").read_text())
    content["files"][manifest.state] = folder.fingerprint(RUN / manifest.state)
    path.write_text(json.dumps(content))
    assert "could run code" in failure(learner(cores), cores, 2, cbs=XLAResume("run"))
    assert not Path("ran").exists()
    path.write_text(json.dumps(content | {"format": 3}))
    with pytest.raises(ValueError, match="has format 3"):
        folder.newest([RUN])


def test_state_that_is_not_plain_is_named(cores, capsys):
    class Table(Callback):
        def after_epoch(self):
            self.rows = pd.DataFrame({"epoch": [self.epoch]})

    learner(cores).xla_fit(1, cbs=[XLAResume("run"), Table()], num_cores=cores)
    assert "does not save `Table.rows`, which holds a DataFrame" in capsys.readouterr().out


def test_an_early_stop_is_a_finished_run(cores):
    def fit(seed):
        learn = learner(cores, seed=seed)
        learn.xla_fit(5, cbs=[XLAResume("run"), EarlyStoppingCallback(min_delta=10)], num_cores=cores)
        return learn

    first = fit(0)
    assert position() == (0, 2, 0, True)
    assert_same_run(fit(1), first)


@on(2, full=(1, "2 processes"))
@pytest.mark.parametrize("whole_tree", [False, True])
def test_sigterm_saves_and_is_then_delivered(cores, whole_tree):
    notebook, delivered = os.getpid(), []

    def terminate(cb):
        if cb.training and (cb.epoch, cb.iter, rank()) == (0, 2, 0):
            workers = [launcher := psutil.Process(os.getsid(0)), *launcher.children(recursive=True)]
            for process in [psutil.Process(notebook), *(workers if whole_tree else ())]:
                process.terminate()
            wait_until(cb.learn._xla_call.keeper._has_sigterm)

    before = signal.signal(signal.SIGTERM, lambda number, frame: delivered.append(position()))
    try:
        cbs = [XLAResume("run"), Callback(after_batch=terminate)]
        learner(cores).xla_fit(50, cbs=cbs, num_cores=cores)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(delivered) == 1 and (0, 0, 3) <= delivered[0][:3] <= (0, 0, 6) and cbs[0].stopped


@full
@on("2 processes")
def test_a_killed_worker_is_named_while_sigterm_is_put_off(cores):
    cb = Callback(after_epoch=lambda cb: rank() == 1 and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(XLAWorkerError, match="core 1 was killed by SIGKILL"):
        learner(cores).xla_fit(1, cbs=[XLAResume("run"), cb], num_cores=cores)


def test_a_failed_write_is_told_and_the_last_one_is_an_error(cores, capsys):
    def lose_folder(cb):
        if not rank():
            cb.epoch or RUN.rename("elsewhere")
            wait_until(lambda: not cb.learn._xla_call.keeper._writer.is_busy)

    cbs = [XLAResume("run"), Callback(before_epoch=lose_folder)]
    assert "last checkpoint was not saved" in failure(learner(cores), cores, 2, cbs=cbs)
    assert "A checkpoint was not saved, and training goes on" in capsys.readouterr().out


def contents(epoch, size=1):
    manifest = folder.Manifest(folder.Position(0, epoch), frozen={"weight": ""})
    return folder.Contents(manifest, torch.zeros(size), {}, torch.ones(1))


@pytest.mark.parametrize("operations", range(12))
def test_an_end_between_any_two_file_operations(operations, monkeypatch):
    RUN.mkdir(parents=True)
    writing, left = folder.Folder(RUN, None), iter(range(operations))
    writing.write(contents(1))
    writing.write(contents(2))

    def ending(operation):
        def unless_ended(*args, **kwargs):
            if next(left, None) is None:
                raise SystemExit
            return operation(*args, **kwargs)

        return unless_ended

    with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, ending(getattr(Path, name)))
        writing.write(contents(3))
    found, damaged = folder.newest([RUN])
    assert found.manifest.position.epoch in (2, 3) and not damaged
    folder.Folder(RUN, found).write(contents(4))
    assert position()[1] == 4 and len(RUN.ls()) == 8


def test_a_full_disk():
    RUN.mkdir(parents=True)
    (writing := folder.Folder(RUN, None)).write(contents(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(OSError, match="Is the disk full"):
                writing.write(contents(2, 2**23))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert position()[1] == 1


def test_plain_data_keeps_its_types():
    values = [np.float32(1), np.arange(6).reshape(2, 3), deque([1], 3), defaultdict(list, a=[math.inf]), Counter("aab")]
    values += [Path("a"), L(L(1), (2,)), L([[1, 2]]), {(1, "a"): None}, 2**80, torch.ones(2, dtype=torch.bfloat16)]
    assert repr(plain.decode(plain.encode(values))) == repr(values)
    for generator in (np.random.default_rng(1), np.random.RandomState(1)):
        assert plain.decode(plain.encode(generator)).random() == generator.random()


@full
def test_sharded():
    def make(cores, **kwargs):
        def model():
            return nn.Sequential(nn.Linear(64, 2048), nn.Linear(2048, 64), *noisy())

        return learner(cores, model, splitter=halves, **kwargs)

    def fit(learn, cbs):
        learn.xla_fine_tune(2, cbs=[*cbs, GradientAccumulation(4 * BS)], num_cores=2, shard=True)

    assert_same_run(*in_sessions(2, make, fit, [(0, 2, 1), (1, 3, 2)]))


HOST = """
from test_resume import *
from fastai_xla.workers import pool

pool.LAUNCHER = process_layout.LAUNCHER
fit = lambda learn, cbs: learn.xla_fit_one_cycle(2, cbs=cbs, num_cores=4, spmd=False)
fit(whole := learner(4, noisy), [StopAt()])
fit(learner(4, noisy), [StopAt(1, 2), XLAResume("run", 0, 1e6)])
fit(learn := learner(4, noisy, seed=1), [StopAt(), XLAResume("run")])
assert_same_run(learn, whole)
"""


@full
def test_a_pod_slice_needs_the_files_on_one_host(tmp_path):
    command, hosts = script(HOST, tmp_path / "host.py"), []
    for host in "01":
        Path(host).mkdir()
        layout = {process_layout.STORE: str(tmp_path / "gloo"), process_layout.HOST: host, process_layout.HOSTS: "2"}
        hosts.append(subprocess.Popen(command, cwd=host, env=os.environ | layout))
    try:
        wait_until(lambda: any(host.poll() for host in hosts) or all(host.poll() == 0 for host in hosts), 240)
    finally:
        for host in hosts:
            host.kill()
    assert [host.wait() for host in hosts] == [0, 0]
    assert position("0" / RUN) == (0, 2, 0, True) and not files("1")


@full
def test_to_xla():
    run_script("""
        from test_resume import *

        def make(cores, **kwargs):
            return learner(1, noisy, splitter=halves, **kwargs)

        def fit(learn, cbs):
            learn.to_xla(2).fine_tune(2, cbs=[*cbs, GradientAccumulation(4 * BS)])
            learn.from_xla()

        assert_same_run(*in_sessions(1, make, fit, [(0, 2, 1), (1, 3, 2)]))
    """)


@pytest.mark.full
def test_a_read_only_folder_and_another_core_count(cores):
    whole = learner(1)
    whole.fit_one_cycle(2)
    learner(cores).xla_fit_one_cycle(2, cbs=[XLAResume("old", 0, 1e6), StopAt(1, 2)], num_cores=cores)
    before, learn = files("models/old"), learner(1, seed=1)
    learn.xla_fit_one_cycle(2, cbs=XLAResume("run", read_from=Path("models/old").resolve()), num_cores=1)
    assert_same_training(learn, whole)
    assert files("models/old") == before and position() == (0, 2, 0, True)
