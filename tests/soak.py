"""`make soak`: many calls in a row, some cold and some with a fault. Fails on a hang, a crash or a leak,
and on an error that comes late. Then `kills.py`."""

import argparse
import faulthandler
import signal
import tempfile
from contextlib import redirect_stdout

from helpers import *

from fastai_xla.calls import warm

FAULTS = {
    "exception": (lambda notebook: 1 / 0, XLAWorkerError),
    "SIGKILL": (lambda notebook: os.kill(os.getpid(), signal.SIGKILL), XLAWorkerError),
    "SIGABRT": (lambda notebook: os.abort(), XLAWorkerError),
    "exit": (lambda notebook: os._exit(3), XLAWorkerError),
    "interrupt": (lambda notebook: (os.kill(notebook, signal.SIGINT), time.sleep(60)), KeyboardInterrupt),
}
EVENTS = ("before_fit", "before_train", "after_pred", "before_step", "after_batch", "before_validate", "after_epoch")


PROMPT = 10  # seconds from a fault to its error


def strike(fault, *args):
    Path("struck").write_text(str(time.time()))
    fault(*args)


def delay():
    "The seconds since the last fault."
    return time.time() - float(Path("struck").read_text())


def planted(draw, cores):
    "A callback that fails on one core, and the error that it must give."
    (fault, error), core, notebook = FAULTS[draw.choice(sorted(FAULTS))], draw.randrange(cores), os.getpid()
    return Callback(**{draw.choice(EVENTS): lambda cb: rank() == core and strike(fault, notebook)}), error


def stall(cores, limit=4):
    "The seconds by which the error for a stuck core comes after its limit."
    learn = learner(cores)
    learn.xla_fit(1, num_cores=cores)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(XLAWorkerError, match="Core 1 has made no progress"):
        patch.setenv("FASTAI_XLA_TIMEOUT", str(limit))
        learn.xla_fit(1, cbs=Callback(after_train=lambda cb: rank() == 1 and strike(time.sleep, 600)), num_cores=cores)
    return delay() - limit


def orphan(cores):
    "The seconds that workers outlive a notebook that is killed."
    command = script(f"""
        from helpers import *

        learner({cores}).xla_fit(10_000, cbs=Callback(after_epoch=lambda cb: Path("on").touch()), num_cores={cores})
    """)
    Path("on").unlink(missing_ok=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as notebook:
        try:
            wait_until(Path("on").exists)
        finally:
            strike(notebook.kill)
    wait_until(lambda: not descendants())
    return delay()


def soak(cores, calls, draw):
    learn, me, began = learner(cores), psutil.Process(), time.monotonic()
    kinds = ["cold", "fault"] * (calls // 10)
    kinds += ["warm"] * (calls - len(kinds))
    draw.shuffle(kinds)
    descriptors, workers, slowest, delays = me.num_fds(), set(), 0.0, []
    for kind in kinds:
        faulthandler.dump_traceback_later(180, exit=True)  # a hang
        started = time.monotonic()
        if kind == "fault":
            cb, error = planted(draw, cores)
            with pytest.raises(error) as raised:
                learn.xla_fit(1, cbs=cb, num_cores=cores)
            delays.append(delay())
            if not (warm.pool and "ZeroDivisionError" in str(raised.value)):  # only an exception may keep the workers
                assert not descendants() and me.num_fds() == descriptors
        else:
            if kind == "cold":
                xla_release()
                assert not descendants() and me.num_fds() == descriptors
            learn.xla_fit_one_cycle(1, num_cores=cores)
            assert_close(tensor(learn.recorder.values[-1][1:]), tensor(learn.validate()))
            workers.add((len(found := descendants()), sum(psutil.Process(pid).num_fds() for pid in found)))
        slowest = max(slowest, time.monotonic() - started)
    xla_release()
    assert not descendants() and me.num_fds() == descriptors
    faulthandler.dump_traceback_later(360, exit=True)
    delays += [stall(cores), orphan(cores)] if cores > 1 else [orphan(cores)]
    assert max(delays) < PROMPT, delays
    processes, held = zip(*workers, strict=True)
    assert len(set(processes)) == 1 and max(held) - min(held) <= 2 * cores, workers
    return (
        f"{cores} replicas: {dict(Counter(kinds))} in {time.monotonic() - began:.0f} s, the slowest {slowest:.0f} s. "
        f"Every fault was handled within {max(delays):.1f} s. "
        f"Between calls, {processes[0]} processes with {min(held)} to {max(held)} descriptors; none at the end."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["STARTED_BY"] = f"soak {os.getpid()}"
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)  # for the script that imports `helpers`
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        os.chdir(folder)
        for cores in args.cores:
            with redirect_stdout(nowhere):
                summary = soak(cores, args.calls, random.Random(args.seed))
            print(summary, flush=True)
        kills = ["--kills", args.kills, "--of-workers", args.kills // 10, "--seed", args.seed]
        subprocess.run([sys.executable, Path(os.environ["PYTHONPATH"], "kills.py"), *map(str, kills)], check=True)
