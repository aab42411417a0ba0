"""Compare a step's time with that of another checkout of this library, such as the last release's.

A shared machine's speed drifts within seconds, by more than most changes are worth. So each checkout runs one long
fit, the two take their epochs in turn, and each epoch is compared with its neighbour.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
WARM_UP = 2  # epochs


def train(folder, name, epochs, reads):
    "In a process that imports one of the checkouts. An epoch waits for `go`, and writes its time to `done`."
    import loops
    import models
    from fastai.callback.core import Callback

    class InTurn(Callback):
        order, began = 100, None

        def end_turn(self):
            "An epoch's time includes the copy of the learner that follows it."
            if self.began:
                Path(folder, "done").write_text(str(loops.reading()["time"] - self.began))

        def before_epoch(self):
            self.end_turn()
            Path(folder, "go").read_text()
            self.began = time.time()

        after_fit = end_turn

    steps = models.MODELS[name].steps
    models.learner(name, steps).xla_fit_one_cycle(epochs, cbs=[InTurn(), *[loops.KeepLoss()] * reads], num_cores=1)


@contextlib.contextmanager
def fit_in(checkout, name, epochs, reads):
    "Gives a function that lets the fit take an epoch, and returns the seconds."
    with tempfile.TemporaryDirectory() as folder:
        for pipe in ("go", "done"):
            os.mkfifo(Path(folder, pipe))
        environ = os.environ | {"PJRT_DEVICE": "CPU", "PYTHONPATH": f"{checkout}:{HERE / 'benchmarks'}"}
        program = f"import against; against.train(*{json.dumps([folder, name, epochs, int(reads)])})"
        process = subprocess.Popen([sys.executable, "-c", program], env=environ, cwd=folder, stdout=subprocess.DEVNULL)

        def epoch():
            Path(folder, "go").write_text("\n")
            return float(Path(folder, "done").read_text())

        def interrupt_on_failure():
            "The pipes would wait for ever. The fit has printed its own error."
            if process.wait():
                os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt_on_failure, daemon=True).start()
        try:
            yield epoch
            process.wait()
        finally:
            process.kill()


def compare(checkout, name, turns, reads):
    "The seconds of the other checkout's epochs, and of this one's."
    epochs = WARM_UP + turns
    with fit_in(checkout, name, epochs, reads) as theirs, fit_in(HERE, name, epochs, reads) as ours:
        return [(theirs(), ours()) for _ in range(epochs)][WARM_UP:]


def main():
    import models

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path, help="as made by `git worktree add`")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--turns", type=int, default=20, help="the epochs that each takes")
    parser.add_argument("--reading-the-loss", action="store_true", help="in a callback, at every step")
    args = parser.parse_args()
    if not (args.checkout / "fastai_xla/all.py").exists():
        parser.error(f"{args.checkout} is not a checkout of this library. Make one with `git worktree add`.")
    print("| Model | The other, ms a step | This one | Median ratio | Its quartiles |\n" + "| --- " * 5 + "|")
    for name in args.models:
        pairs = compare(args.checkout.resolve(), name, args.turns, args.reading_the_loss)
        theirs, ours = (1e3 * statistics.median(side) / models.MODELS[name].steps for side in zip(*pairs, strict=True))
        low, middle, high = statistics.quantiles(ours / theirs for theirs, ours in pairs)
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {middle:.2f} | {low:.2f}, {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
