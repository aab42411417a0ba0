"""A plain `pip install` outside the checkout gives a library that trains, and replaces nothing."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRAIN = """
from fastai.test_utils import synth_learner
from fastai.torch_core import set_seed
import fastai_xla.all

set_seed(0)
learn = synth_learner()
(untrained,) = learn.validate()
learn.xla_fit(2, 0.05, num_cores=2)
assert learn.validate()[0] < untrained / 2
print(fastai_xla.__file__)
"""


def run(*command, **options):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environ, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
@pytest.mark.full
def test_install_beside_this_torch(source, tmp_path):
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "*.egg-info", "build", "nbs"))
    run(sys.executable, "-m", "venv", "env")
    python, (packages,) = tmp_path / "env/bin/python", Path("env").glob("lib/*/site-packages")
    installed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "platform.pth").write_text("\n".join(installed))  # as on Kaggle, torch is there already
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "./copy")
        (what,) = Path().glob("fastai_xla-*.whl")
        sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("fastai_xla/**/*.py")}
        with zipfile.ZipFile(what) as wheel:
            shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert shipped == sources | {"fastai_xla/py.typed"}
        assert all(str(Path(name).with_name("__init__.py")) in shipped for name in shipped)
    else:
        for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "."]):
            run("git", *arguments, cwd="copy")
        what = f"git+file://{tmp_path}/copy"
    before = set(packages.iterdir())
    run(python, "-m", "pip", "install", "--dry-run", "--report", "plan.json", what)
    run(python, "-m", "pip", "install", "--ignore-installed", "--no-deps", what)  # the checkout's install is visible
    assert all(
        item["metadata"]["name"] == "fastai_xla" for item in json.loads(Path("plan.json").read_text())["install"]
    )
    assert {path.name.split("-")[0] for path in set(packages.iterdir()) - before} == {"fastai_xla"}
    shutil.rmtree("copy")
    assert str(packages.resolve()) in run(python, "-c", TRAIN)
