"""Workers that cannot start, chips that are still busy, and settings that must not reach a run."""

from helpers import *

from fastai_xla.tpu import chips
from fastai_xla.util.processes import interpreter
from fastai_xla.workers import pool

BUSY = "TPU initialization failed: open(/dev/vfio/1): Device or resource busy"
BROKEN = "TPU initialization failed: No hardware is found"


@pytest.fixture
def chip_errors(cores, monkeypatch):
    "The file of errors with which the next starts fail."
    xla_release()
    monkeypatch.setattr(pool, "LAUNCHER", "from closed_chip import main")
    monkeypatch.setenv("CHIP_ERRORS", str(errors := Path("errors").resolve()))
    yield errors
    xla_release()


@on("2 processes", full=["8 processes"])
@full
def test_a_busy_chip_is_tried_again_and_a_broken_one_is_named(cores, chip_errors, capsys):
    "The other processes never end, so `xmp.spawn` never raises."
    chip_errors.write_text(f"{BUSY}\n{BROKEN}\nnot reached")
    with pytest.raises(XLAWorkerError, match=f"^A worker could not start: RuntimeError: {BROKEN}") as raised:
        learner(cores).xla_fit(1, num_cores=cores)
    assert "in open_chip" in raised.value.traceback and "pod slice" not in str(raised.value)
    assert capsys.readouterr().out.count("The TPU is busy") == 1
    assert chip_errors.read_text() == "not reached" and not descendants()


@on("2 processes")
@full
def test_a_chip_that_comes_free_trains(cores, chip_errors):
    chip_errors.write_text(BUSY)
    both(cores, "fit", 1)
    assert not chip_errors.read_text()


@on("2 processes")
@full
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_chip_that_stays_busy_is_an_error(cores, chip_errors, monkeypatch, start_method):
    monkeypatch.setattr(chips, "PATIENCE", 0)
    chip_errors.write_text(BUSY)
    with pytest.raises(XLAWorkerError, match="resource busy\nAnother process holds the TPU"):
        learner(cores).xla_fit(1, num_cores=cores, start_method=start_method)


@on(1)
@full
def test_a_job_waits_for_a_busy_chip_and_fails_with_the_last_core(cores, chip_errors):
    chip_errors.write_text(BUSY)
    assert xla_map(abs, [-1, -2]) == [1, 2]
    xla_release()
    chip_errors.write_text(BROKEN)
    with pytest.raises(XLAMapError, match=f"^2 of 2 jobs .*\n.*A worker could not start: RuntimeError: {BROKEN}"):
        xla_map(abs, [-1, -2])
    assert not descendants()


def test_the_orphans_of_a_crashed_worker_are_gone_once_it_is_stopped():
    "This one has left the process group too, so only its session tells whose it is."
    crash = "import os, time; os.fork() and os._exit(1); os.setpgid(0, 0); print(os.getpid()); main = time.sleep"
    with interpreter(crash, (60,), stdout=subprocess.PIPE) as worker:
        orphan = int(worker.stdout.readline())
        assert worker.wait() == 1 and is_running(orphan)
    assert not is_running(orphan)


@on(2)
@pytest.mark.parametrize("name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_the_variables_for_bfloat16_are_ignored_aloud(cores, name, monkeypatch):
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"`{name}` is ignored.*to_bf16"):
        learn = both(cores, "fit", 1, 1e-5, atol=2e-6)
    before, after = learner().model.state_dict(), learn.model.state_dict()
    assert (before["2.weight"] != after["2.weight"]).all()
    assert any(name in note for note in learn.xla_report().notes)


@pytest.mark.parametrize("too_late", [True, *in_full(False)])
@full
def test_the_variables_for_bfloat16_under_to_xla(too_late):
    run_script(
        f"""
        from helpers import *

        learn, plain = learner(), learner()
        with pytest.warns(UserWarning, match="`XLA_USE_BF16` is ignored"):
            if {too_late}:
                import torch_xla

                torch.ones(2).to(torch_xla.device())
                for attempt in range(2):
                    with pytest.raises(RuntimeError, match="XLA started.*restart the kernel.*to_bf16"):
                        learn.to_xla()
            else:
                learn.to_xla().fit(1, 1e-5)
                plain.fit(1, 1e-5)
        assert_same_weights(learn.from_xla(), plain, atol=2e-6)
        """,
        XLA_USE_BF16="1",
        PJRT_DEVICE="CPU",
    )
