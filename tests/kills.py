"""Part of `make soak`: kill runs that have an `XLAResume` at random moments. Each must end as an unbroken one.

A session that goes on from a kill is killed in its turn, until one finishes the run. Each is a fork of this process,
which has done the imports. Most train with `to_xla`, since starting workers takes ten times as long as their work."""

import argparse
import multiprocessing
import shutil
import signal
import tempfile

from helpers import *

from fastai_xla.checkpoints.folder import SCRATCH

RUN = Path("models/run")
MOMENTS = ("in training", "in training", "in a save", "in a save", "in loading", "by SIGTERM")


def session(cores, resumes):
    "Train on `cores` workers, or with none in this process, and save the result."
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    learn = learner(
        cores or 1,
        lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)),
        dls=dict(train=20 * BS),
        splitter=lambda model: [params(model[0]), params(model[1:])],
    )
    marks = Callback(before_fit=lambda cb: Path("begun").touch(), after_step=lambda cb: Path("training").touch())
    cbs = [GradientAccumulation(3 * BS), CSVLogger(), SaveModelCallback(), marks]
    cbs += [XLAResume("run", every=0.02)] * resumes
    if cores:
        learn.xla_fine_tune(2, cbs=cbs, num_cores=cores)
        xla_release()
    else:
        learn.to_xla(1).fine_tune(2, cbs=cbs)
        learn.from_xla()
    log = torch.tensor(pd.read_csv("history.csv").drop(columns="time").to_numpy())
    losses = numbers([learn.recorder.losses])
    torch.save([learn.model.state_dict(), learn.opt.state_dict()["state"], losses, log], "result")


def start(*args):
    for mark in ("begun", "training", "result"):
        Path(mark).unlink(missing_ok=True)
    (process := multiprocessing.get_context("fork").Process(target=session, args=args)).start()
    return process


def scratch_files():
    return {name for name in os.listdir(RUN) if SCRATCH.fullmatch(name)} if RUN.exists() else set()


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while process.is_alive() and not condition():
        assert time.monotonic() < deadline, "The session hangs"
        time.sleep(0.001)


def kill(process, moment, pause):
    "Returns whether that ended the session, and whether it left a file half written."
    wait_for(Path("begun" if moment == "in loading" else "training").exists, process)
    time.sleep(pause / 10 if moment == "in loading" else pause)
    if moment == "in a save":
        wait_for(scratch_files, process)
        time.sleep(pause / 20)  # into any of its files
    before = scratch_files() if moment == "in loading" else set()  # those of an earlier kill
    (process.terminate if moment == "by SIGTERM" else process.kill)()
    process.join(300)
    assert process.exitcode in (0, -signal.SIGKILL, -signal.SIGTERM), process.exitcode
    wait_until(lambda: not descendants())
    return process.exitcode != 0, bool(scratch_files() - before)


def result(process):
    process.join(300)
    assert process.exitcode == 0, process.exitcode
    return torch.load("result")


def soak(cores, kills, draw):
    began, moments, runs, half_written = time.monotonic(), Counter(), 0, 0
    whole = result(start(cores, False))
    while moments.total() < kills:
        shutil.rmtree("models")
        while True:
            process = start(cores, True)
            if moments.total() == kills:
                break
            ended, in_a_write = kill(process, moment := draw.choice(MOMENTS), draw.uniform(0, 0.4))
            if not ended:
                break
            moments[moment] += 1
            half_written += in_a_write
        assert_close(result(process), whole, rtol=0, atol=1e-6)
        runs += 1
    return (
        f"{f'{cores} replicas' if cores else 'to_xla'}: {kills} kills {dict(moments)}, {half_written} of which left a "
        f"file half written, in {runs} runs and {time.monotonic() - began:.0f} s. Every run ended as the unbroken one."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--of-workers", type=int, default=10, help="how many of them are of a call on 2 replicas")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ |= {"STARTED_BY": f"kills {os.getpid()}", "PJRT_DEVICE": "CPU", "OMP_NUM_THREADS": "1"}
    os.environ.setdefault("XLA_FLAGS", " ".join(Path(__file__).with_name("quick_compile.flags").read_text().split()))
    torch.set_num_threads(1)
    import fastai_xla.backend.spawn  # noqa: F401  (it imports torch_xla, and does not start it)

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for cores, kills in ((0, args.kills - args.of_workers), (2, args.of_workers)):
            if kills:
                print(soak(cores, kills, random.Random(args.seed)), flush=True)
