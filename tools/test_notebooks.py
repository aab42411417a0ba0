"""Run the notebooks' examples. Cells marked `#| libtpu` run only where libtpu is installed."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(
    str(path.relative_to(ROOT)) for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts
)

# Each group runs in one process, and a notebook belongs to the first that matches it. The manual's pages share their
# workers, except the self-test, which needs its own. The fourth group puts its own methods on `Learner`, and the fourth
# to sixth start XLA, so they run apart from whatever packs a learner. XLA must start before any backward pass, and the
# sixth starts it on a mesh.
GROUPS = (
    "nbs/tutorials/(kaggle|language_model)",
    r"nbs/(index|api|guide/|tutorials/|workers/pool\.)",
    "nbs/self_test",
    r"nbs/(learner|report|in_process|checkpoints/run\.)",
    r"nbs/(replay/|train/(step|loop|passes|saving|tracing)\.|data/batches|generate/(programs|interception)"
    r"|backend/(clock|device|gathers|blocks|replica|profiler|recompute|spawn|wiring)\."
    "|ops/routing|patches/(recomputation|transformers))",
    "nbs/(backend/(mesh|layers|placeholders)|generate/split_weights)",
    "nbs/",
)


def run(group: str) -> int:
    paths = [path for path in NOTEBOOKS if next(g for g in GROUPS if re.match(g, path)) == group]
    command = [str(Path(sys.executable).with_name("nbdev-test")), "--n-workers", "0"]
    flags = ["--flags", "libtpu"] if find_spec("libtpu") else []
    return subprocess.run([*command, *flags, "--path-re", f"/({'|'.join(map(re.escape, paths))})$"]).returncode


def list_skipped() -> None:
    for path in () if find_spec("libtpu") else NOTEBOOKS:
        if "#| libtpu" in (ROOT / path).read_text():
            print(f"SKIPPED the cells of {path} that compile for a TPU: libtpu is not installed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list-skipped", action="store_true", help="only say what cannot run here")
    failed = False
    if not parser.parse_args().list_skipped:
        with ThreadPoolExecutor(2) as pool:
            failed = any(list(pool.map(run, GROUPS)))
    list_skipped()
    sys.exit(failed)


if __name__ == "__main__":
    main()
