"""A launcher with the layout of processes, in which the chip of process 1 does not open and the others wait for it.

Each start takes one line from the file that `CHIP_ERRORS` names, and fails with it. With no line left, it succeeds.
"""

import os
import threading
from pathlib import Path

import process_layout
from torch_xla._internal import pjrt

from fastai_xla.workers import server

ERRORS, LAUNCHER = "CHIP_ERRORS", "from closed_chip import main"


def open_chip(local_rank, local_cores):
    if local_rank == 1:
        raise RuntimeError(os.environ["CHIP_ERROR"])
    threading.Event().wait()


def main(*arguments):
    errors = Path(os.environ[ERRORS])
    if lines := errors.read_text().splitlines():
        errors.write_text("\n".join(lines[1:]))
        os.environ["CHIP_ERROR"], pjrt.initialize_multiprocess = lines[0], open_chip
        pjrt.initialize_singleprocess = lambda: open_chip(1, 1)
    (server if os.environ["CPU_NUM_DEVICES"] == "1" else process_layout).main(*arguments)
