"""After any fault: an error, nothing left behind, the last finished epoch, and a next call that works.

`make soak` times the errors.
"""

import resource
import signal
import tempfile
import threading
import time

import psutil
from helpers import *

from fastai_xla import calls
from fastai_xla.workers.board import Board

BOTH = on(2, full=["2 processes"])
ALL = on(2, "2 spmd", full=["2 processes"])
DATA = dict(shuffle=False, train=6 * BS, valid=200)


def boom():
    raise ValueError("planted fault")


def is_last():
    "Inside a call, whether this is core 1, or the one worker of SPMD."
    import torch_xla.runtime as xr

    return xr.is_spmd() or rank() == 1


@pytest.fixture
def last(cores, request):
    "The number that an error gives that worker."
    return 0 if "spmd" in request.node.callspec.params["cores"] else 1


class Arm(Callback):
    "Arms the traps of the last worker for the second epoch."

    def before_epoch(self):
        if self.epoch == 1 and is_last():
            Path("armed").touch()


class Trap:
    "Strikes once armed: in the last worker, or wherever item `index` is loaded."

    def __init__(self, fault):
        self.fault = fault

    def __call__(self, value=None):
        if Path("armed").exists() and is_last():
            self.fault()
        return value

    def in_loader(self, item):
        if Path("armed").exists() and torch.equal(item[0], self.item):
            self.fault()
        return item


def trapped(cores, place, fault=boom):
    learn, trap = learner(cores, dls=DATA), Trap(fault)
    trap.item = learn.dls.train.dataset[3 * BS - 1][0]
    if place == "model":
        learn.model.append(Lambda(trap))
    elif place == "loss":
        learn.loss_func = lambda pred, target: F.cross_entropy(trap(pred), target)
    elif place == "callback":
        learn.add_cb(Callback(after_backward=lambda cb: cb.iter == 3 and trap()))
    elif place == "metric":
        learn.metrics = lambda pred, target: accuracy(trap(pred), target)
    elif place == "dataset":
        learn.dls.train.after_item = trap.in_loader
    return learn


@pytest.fixture
def recovers(cores, tmp_path_factory, monkeypatch):
    "Checks a learner whose call has just failed after `epochs`. The workers are `kept`, or gone."
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.getbasetemp() / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    temporary.mkdir(exist_ok=True)

    def check(learn, epochs=1, kept=False):
        assert not [p for p in Path().rglob(".*") if p.is_file()]
        if kept:
            pool = calls.warm.pool
            assert set(descendants()) == {pool.launcher.pid, *(core.pid for core in pool.cores.values())}
        else:
            assert not descendants() and not [p for p in temporary.rglob("*") if p.is_file()]
        plain = learner(dls=DATA)
        if epochs:
            plain.fit(epochs)
            assert_same_training(learn, plain)
            assert_close(learn.opt.state_dict(), plain.opt.state_dict(), **WEIGHTS)
        assert_same_weights(learn, plain)
        assert not any(isinstance(cb, Arm) for cb in learn.cbs)
        Path("armed").unlink(missing_ok=True)
        plain.fit(1)
        learn.xla_fit(1, num_cores=cores)
        assert_same_training(learn, plain)
        assert not kept or calls.warm.pool is pool

    return check


def fail(learn, cores, match, error=XLAWorkerError, cbs=()):
    with pytest.raises(error, match=match) as raised:
        learn.xla_fit(3, cbs=[Arm(), *cbs], num_cores=cores)
    return raised.value


@ALL
@pytest.mark.parametrize("place", ["model", *in_full("loss", "callback", "metric", "dataset")])
def test_an_exception_on_one_core(cores, place, recovers, last):
    learn = trapped(cores, place)
    error = fail(learn, cores, rf"^Core {last} failed with .*ValueError: (.*\s+)?planted fault")
    assert error.core == last and ", in boom" in error.traceback
    recovers(learn, kept=True)


@ALL
@full
def test_an_exception_that_cannot_be_pickled(cores, recovers):
    def awkward():
        class Awkward(Exception):
            def __init__(self, lock, count):
                super().__init__("holds a lock")
                self.lock = lock

        raise Awkward(threading.Lock(), 2)

    fail(learn := trapped(cores, "callback", awkward), cores, r"Awkward: .*\s+holds a lock")
    recovers(learn, kept=True)


@ALL
@full
def test_an_exception_while_unpacking(cores, recovers):
    class Fragile(Callback):
        def __setstate__(self, state):
            if is_last():
                boom()

    fail(learn := learner(cores, dls=DATA), cores, "planted fault", cbs=[Fragile()])
    recovers(learn, epochs=0, kept=True)


def die(number):
    os.write(2, b"famous last words\n")
    signal.pthread_kill(threading.get_ident(), number)


@on("2 processes", "2 spmd", full=[2])
@pytest.mark.parametrize("name", ["SIGKILL", *in_full("SIGSEGV")])
def test_a_worker_killed_by_a_signal(cores, name, recovers, last):
    learn = trapped(cores, "callback", partial(die, signal.Signals[name]))
    error = fail(learn, cores, f"(?s)core.* {last} was killed by {name}.*famous last words")
    assert ("memory: lower `num_workers` or `bs`" in str(error)) == (name == "SIGKILL")
    recovers(learn)


@ALL
@full
def test_a_loader_process_killed(cores, recovers):
    fail(
        learn := trapped(cores, "dataset", partial(die, signal.SIGKILL)), cores, "loader process was killed by SIGKILL"
    )
    recovers(learn, kept=True)


def interrupt(pid):
    os.kill(pid, signal.SIGINT)
    time.sleep(600)


@ALL
@full
def test_an_interrupt_in_training(cores, recovers):
    fail(learn := trapped(cores, "callback", partial(interrupt, os.getpid())), cores, None, KeyboardInterrupt)
    recovers(learn)


def interrupt_when(condition):
    def watch():
        wait_until(condition)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@ALL
@full
def test_an_interrupt_in_start_up(cores, recovers):
    xla_release()
    interrupt_when(descendants)
    fail(learn := learner(cores, dls=DATA), cores, None, KeyboardInterrupt)
    recovers(learn, epochs=0)


@on(2, full=["2 processes", "2 spmd"])
@full
def test_a_compile_shows_on_the_bar_and_can_be_interrupted(cores, recovers, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    learn = learner(cores, dls=DATA)
    learn.model.append(Unrolled(1500))
    interrupt_when(lambda: re.search(r"Epoch 2/3[^\r]*compiling 00:01", terminal.getvalue()))
    fail(learn, cores, None, KeyboardInterrupt)
    recovers(learn)


@on(2, full=["2 processes", "2 spmd"])
def test_a_full_disk_leaves_the_earlier_checkpoint(cores, recovers):
    class FillDisk(Callback):
        def after_validate(self):
            if self.epoch == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    learn = learner(cores, dls=DATA)
    fail(learn, cores, "Could not write .*model.pth.* Is the disk full", cbs=[FillDisk(), SaveModelCallback()])
    assert os.listdir("models") == ["model.pth"]
    earlier = learner(dls=DATA)
    earlier.fit(1)
    assert_close(torch.load("models/model.pth"), earlier.model.state_dict(), **WEIGHTS)
    xla_release()  # the limit is the process's
    recovers(learn, epochs=2)


def shorten_timeout(monkeypatch, cores, seconds):
    "On a busy machine, the imports of a cold worker's first call can take longer."
    learner(cores, dls=DATA).xla_fit(1, num_cores=cores)
    monkeypatch.setenv("FASTAI_XLA_TIMEOUT", str(seconds))


@BOTH
@pytest.mark.parametrize("place", ["callback", *in_full("model")])
@full
def test_a_stuck_core_is_named_with_its_stack(cores, place, recovers, monkeypatch):
    "When it is stuck in the model, the other process waits inside its step, for the result of a collective."

    def sleep_for_ever():
        time.sleep(600)

    learn = trapped(cores, place, sleep_for_ever)
    with monkeypatch.context() as patched:
        shorten_timeout(patched, cores, 4)
        error = fail(learn, cores, r"Core 1 has made no progress for \d+ s.*FASTAI_XLA_TIMEOUT")
    assert "in sleep_for_ever" in error.traceback
    recovers(learn)


@ALL
@full
def test_a_stuck_loader_is_named(cores, recovers, monkeypatch):
    learn = trapped(cores, "dataset", partial(time.sleep, 600))
    with monkeypatch.context() as patched:
        shorten_timeout(patched, cores, 4)
        fail(learn, cores, r"has had no batch from its loader for \d+ s.*FASTAI_XLA_TIMEOUT")
    recovers(learn)


@BOTH
@full
def test_a_slow_loader_or_save_is_not_a_fault(cores, monkeypatch):
    "XLA:CPU aborts when a replica is 15 seconds late to a collective."

    class SlowToSave(nn.Identity):
        def get_extra_state(self):
            class Slow:
                def __reduce__(self):
                    time.sleep(16)
                    return int, ()

            return Slow()

    learn = trapped(cores, "dataset", partial(time.sleep, 16))
    with pytest.warns(UserWarning, match="wait for data"):
        learn.xla_fit(2, cbs=Arm(), num_cores=cores)
    Path("armed").unlink()
    learn.model.append(SlowToSave())
    monkeypatch.setenv("FASTAI_XLA_TIMEOUT", "8")
    learn.xla_run(lambda learn: (learn.save("slow"), learn.fit(1)), num_cores=cores)
    assert len(learn.recorder.values) == 1 and Path("models/slow.pth").exists()


@BOTH
@full
def test_a_long_compile_that_a_read_starts_is_not_a_fault(cores, monkeypatch):
    def read_on_core_1(learn):
        Path("armed").touch()
        length, seconds = 200, 0
        while rank() == 1 and seconds < 6:
            total = Unrolled(length)(torch.ones(4, 4, device=learn._xla_step.replica.device)).sum()
            began = time.monotonic()
            assert total.item() == 16
            length, seconds = length * 3 // 2, time.monotonic() - began
        return learn.validate()

    shorten_timeout(monkeypatch, cores, 4)
    learn = learner(cores)
    assert_close(tensor(learn.xla_run(read_on_core_1, num_cores=cores)), tensor(learn.validate()))


@BOTH
@full
def test_cores_out_of_step_are_an_error(cores):
    with pytest.raises(XLAWorkerError, match="out of step"):
        learner(cores).xla_run(lambda learn: learn.fit(1) if rank() else None, num_cores=cores)


@pytest.mark.parametrize("layout", ["processes", *in_full("threads", "spmd")])
@full
def test_the_workers_exit_when_the_notebook_is_killed(layout, tmp_path):
    command = script(f"""
        import process_layout
        from helpers import *
        from fastai_xla.workers import pool

        os.environ[process_layout.STORE] = "{tmp_path}/gloo-"
        pool.LAUNCHER = process_layout.LAUNCHER if {layout == "processes"} else pool.LAUNCHER
        touch = Callback(after_epoch=lambda cb: Path("training").touch())
        learner(2).xla_fit(10_000, cbs=touch, num_cores=2, spmd={layout == "spmd"})
    """)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as notebook:
        try:
            wait_until(Path("training").exists)
            family = psutil.Process(notebook.pid).children(recursive=True)
        finally:
            notebook.kill()
    assert len(family) >= (2 if layout == "spmd" else 4)
    wait_until(lambda: not any(is_running(process.pid) for process in family))


@on(8)
@full
def test_resuming_in_a_new_process_on_other_cores(cores):
    run_script("""
        from helpers import *

        stop = Callback(before_epoch=lambda cb: 1 / (2 - cb.epoch))
        learn = learner(2, dls=dict(shuffle=False))
        with pytest.raises(XLAWorkerError, match="ZeroDivisionError"):
            learn.xla_fit_one_cycle(4, cbs=[stop, SaveModelCallback(every_epoch=True, with_opt=True)], num_cores=2)
    """)
    unbroken = learner(dls=dict(shuffle=False))
    unbroken.fit_one_cycle(4)
    learn = learner(cores, dls=dict(shuffle=False), seed=1).load("model_1")
    learn.xla_fit_one_cycle(4, start_epoch=2, num_cores=cores)
    assert learn.recorder.lrs == pytest.approx(unbroken.recorder.lrs[12:], rel=1e-6)
    assert_same_weights(learn, unbroken)


def test_a_post_is_never_read_half_written():
    "That would look like a core that has been stuck since the machine started."
    board = Board()
    board.post(0, "device")
    writer = (
        f"from fastai_xla.workers.board import Board; b = Board({board.fd})\nfor _ in range(10**6): b.post(0, 'device')"
    )
    phases = set()
    with subprocess.Popen([sys.executable, "-c", writer], pass_fds=[board.fd]) as process:
        while process.poll() is None:
            phases.update(board.read(0)[0] for _ in range(1000))
    board.close()
    assert phases == {"device"} and process.returncode == 0
