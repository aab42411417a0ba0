"""One live run to a folder, with no help from the file system but reading and writing."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastai_xla.checkpoints import lock
from fastai_xla.util.files import discard

HOLD = """
import pathlib, sys
from fastai_xla.checkpoints.lock import Lock

Lock(pathlib.Path.cwd()).acquire()
print(flush=True)
sys.stdin.read()
"""


def test_a_killed_run_leaves_no_lock_in_force(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        with pytest.raises(lock.FolderInUse, match=f"process {run.pid}"):
            lock.Lock(tmp_path).acquire()
        run.kill()
    (mine := lock.Lock(tmp_path)).acquire()
    assert list(tmp_path.iterdir()) == [mine.file]
    mine.release()


def test_runs_that_begin_together_never_both_hold_it(tmp_path):
    for _ in range(5):
        locks = [lock.Lock(tmp_path) for _ in range(2)]
        with ThreadPoolExecutor(2) as threads:
            errors = [attempt.exception() for attempt in [threads.submit(each.acquire) for each in locks]]
        assert errors.count(None) == 1
        for each in locks:
            each.release()


def test_a_run_on_another_machine_is_live_while_it_renews_its_file(tmp_path, monkeypatch):
    class Elsewhere(lock.Lock):
        def _write(self, flags):
            with open(os.open(self.file, os.O_WRONLY | flags), "w") as file:
                json.dump({"machine": "another", "host": "colab", "pid": 1, "time": f"{time.time():.3f}"}, file)

    monkeypatch.setattr(lock, "RENEW_EVERY", 0.05)
    (other := Elsewhere(tmp_path)).acquire()
    with pytest.raises(lock.FolderInUse, match="on colab"):
        lock.Lock(tmp_path).acquire()
    other._released.set()  # as if it were killed
    monkeypatch.setattr(lock, "EXPIRES_AFTER", 0.3)
    (mine := lock.Lock(tmp_path)).acquire()
    assert other.is_lost
    mine.release()


def test_a_file_is_emptied_before_it_is_deleted():
    for name in ("alone", "linked"):
        Path(name).write_text("weights")
    os.link("linked", "kept")
    with open("alone") as in_the_bin:
        discard(Path("alone"))
        discard(Path("linked"))
        assert in_the_bin.read() == ""
    assert os.listdir() == ["kept"] and Path("kept").read_text() == "weights"
