"""Workers and loader processes that outlive a call or an epoch, and behave as fresh ones."""

import psutil
from helpers import *

from fastai_xla import calls


def pid(learn):
    return os.getpid()


@on(1, 2, "2 processes")
def test_a_repeated_call_has_the_same_workers_and_no_compile(cores):
    def fit(learn):
        before = counts().compiles
        learn.fit_one_cycle(1)
        return os.getpid(), counts().compiles - before

    learn = learner(cores)
    first, _ = learn.xla_run(fit, num_cores=cores)
    assert learn.xla_run(fit, num_cores=cores) == learner(cores, seed=1).xla_run(fit, num_cores=cores) == (first, 0)


@on(1, 2)
@pytest.mark.parametrize("replay", [True, *in_full(False)])
def test_one_training_graph_serves_lr_find_a_fit_and_a_loaded_checkpoint(cores, replay):
    def model():
        return mlp(nn.Linear(16, 11 + replay), nn.Linear(11 + replay, 16))  # no other test's graph

    def fit(learn):
        learn.xla_fit_one_cycle(1, num_cores=cores, replay=replay)
        return [found for found in learn.xla_report().compiles if found.phase == "training"]

    learn = learner(cores, model)
    learn.xla_lr_find(num_it=10, suggest_funcs=None, show_plot=False, num_cores=cores, replay=replay)
    assert not fit(learn)
    learn.save("trained")
    assert not fit(learner(cores, model).load("trained"))


def test_a_large_dataset_is_sent_once_and_shared(cores):
    def private_memory(learn):
        total = float(learn.dls.train.dataset.tensors[0].sum())
        return total, psutil.Process().memory_info().rss - psutil.Process().memory_info().shared

    _, before = learner(cores).xla_run(private_memory, num_cores=cores)
    x = torch.ones(2**20, 64)
    learn = learner(cores, dls=dict(data=(x, torch.zeros(len(x), dtype=torch.long)), train=len(x) - 70))
    total, after = learn.xla_run(private_memory, num_cores=cores)
    assert calls.warm.pool.arena.written > x.nbytes and after - before < x.nbytes / 4
    learn.xla_run(pid, num_cores=cores)
    assert calls.warm.pool.arena.written < 2**16
    x[-100] = 2**20  # a change is seen, wherever it is
    assert learn.xla_run(private_memory, num_cores=cores)[0] == pytest.approx(total + 2**26)


def test_a_warm_worker_follows_every_change(cores, monkeypatch):
    def observe(learn):
        import edited
        from PIL import ImageFile

        edited.calls += 1
        os.environ["LEFT"] = os.environ.get("LEFT", "") + "x"
        found = (
            edited.VALUE,
            edited.calls <= cores,
            os.environ.get("SETTING"),
            Path.cwd().name,
            len(os.environ["LEFT"]) <= cores,
        )
        return *found, hasattr(learn, "added"), ImageFile.LOAD_TRUNCATED_IMAGES

    learn = learner(cores)
    first = learn.xla_run(pid, num_cores=cores)
    for value in ("one", "three"):
        Path(value).mkdir()
        with monkeypatch.context() as changed:
            Path("edited.py").write_text(f"VALUE, calls = {value!r}, 0")
            changed.syspath_prepend(Path.cwd())
            changed.chdir(value)
            if value == "one":
                changed.setenv("SETTING", value)
                changed.setattr(Learner, "added", lambda self: None, raising=False)
                changed.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
            is_on = value == "one"
            assert learn.xla_run(observe, num_cores=cores) == (
                value,
                True,
                "one" if is_on else None,
                value,
                True,
                is_on,
                is_on,
            )
    assert learn.xla_run(pid, num_cores=cores) == first


def test_release_stops_the_workers(cores):
    learn = learner(cores)
    worker = learn.xla_run(pid, num_cores=cores)
    xla_release()
    xla_release()
    assert not is_running(worker) and not descendants()


@full
def test_workers_that_died_while_idle_are_replaced(cores):
    learn = learner(cores)
    worker = psutil.Process(learn.xla_run(pid, num_cores=cores))
    worker.kill()
    wait_until(lambda: not is_running(worker.pid))
    assert learn.xla_run(pid, num_cores=cores) != worker.pid


class LoaderPids(Callback):
    run_valid = False

    def before_fit(self):
        self.pids = set()

    def after_batch(self):
        self.pids.add(self.x[0, 0].item())


def stamp(batch):
    return torch.full_like(batch[0], os.getpid()), batch[1]


@on(1, 2)
def test_batch_transforms_run_in_loader_processes_that_last_and_are_budgeted(cores):
    def fit(learn):
        learn.fit(3, cbs=(seen := LoaderPids()))
        return os.getpid(), seen.pids

    worker, pids = learner(cores, dls=dict(after_batch=stamp, num_workers=16)).xla_run(fit, num_cores=cores)
    assert worker not in pids and len(pids) == min(max(len(os.sched_getaffinity(0)) // cores, 1), 6)


def test_a_dataset_that_a_callback_changes_is_loaded_anew(cores):
    class Fade(Callback):
        def after_epoch(self):
            dataset = self.dls.train.dataset
            dataset.tensors = dataset.tensors[0] * 0.5, dataset.tensors[1]

    both(cores, "fit", 3, make=lambda cores: learner(cores, cbs=Fade()))


@on(2, full=["2 processes"])
def test_a_warning_shows_once_in_each_call(cores, capsys):
    "Training batches load in each core's loader processes, and the one validation batch on the core itself."

    def complain(batch):
        warnings.warn("a dubious batch", stacklevel=1)
        return batch

    for warned in (["train"], ["train", "valid"]):
        learn = learner(cores, dls=dict(valid=BS))
        for name in warned:
            getattr(learn.dls, name).after_batch = complain
        learn.xla_fit(2, num_cores=cores)
        out, err = capsys.readouterr()
        assert "dubious" not in out and err.count("UserWarning: a dubious batch") == 1


@on(1)
def test_loading_does_not_import_jax(cores):
    def fit(learn):
        import torch_xla.debug.profiler as xp

        asked, ask = [], xp.maybe_get_jax
        xp.maybe_get_jax = lambda **kwargs: asked.append(1)
        learn.fit(1)
        xp.maybe_get_jax = ask
        return asked

    assert learner().xla_run(fit, num_cores=cores) == []


@full
def test_a_change_of_precision_reaches_the_workers_and_is_compiled():
    "XLA:CPU computes the same at any precision, so only a compile shows that the old graphs are not used."
    run_script("""
        import torch_xla.backends
        from helpers import *

        def fit(learn):
            before = counts().compiles
            learn.fit(1)
            return torch_xla.backends.get_mat_mul_precision(), counts().compiles > before

        for precision, compiles in [("default", True), ("highest", True), ("highest", False), ("default", False)]:
            torch_xla.backends.set_mat_mul_precision(precision)
            assert learner(2).xla_run(fit, num_cores=2) == (precision, compiles)
        learner(2).xla_run(lambda learn: torch_xla.backends.set_mat_mul_precision("high"), num_cores=2)
        assert learner(2).xla_run(fit, num_cores=2) == ("high", True)
    """)
