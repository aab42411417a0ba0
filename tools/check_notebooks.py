"""Fail unless the notebooks are clean and the package is exactly their export. Works on a copy, so changes nothing."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "fastai_xla"


def regenerate(copy: Path) -> None:
    "Clean and export the notebooks in `copy`. Its package starts empty, as export never removes a module."
    shutil.copytree(ROOT / "nbs", copy / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    (copy / PACKAGE).mkdir()
    shutil.copy(ROOT / PACKAGE / "__init__.py", copy / PACKAGE)
    for command in ("nbdev-clean", "nbdev-export"):
        subprocess.run([Path(sys.executable).with_name(command)], cwd=copy, check=True)


def modules(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in (root / PACKAGE).rglob("*.py")}


def differences(copy: Path) -> list[str]:
    "How the checkout differs from the regenerated `copy`."
    found = []
    for cleaned in sorted(copy.glob("nbs/**/*.ipynb")):
        path = cleaned.relative_to(copy)
        if json.loads(cleaned.read_bytes()) != json.loads((ROOT / path).read_bytes()):
            found.append(f"{path} is not clean: run `make format`.")
    present, exported = modules(ROOT), modules(copy)
    for path in sorted(present.keys() | exported.keys()):
        if path not in exported:
            found.append(f"{path} comes from no notebook: delete it.")
        elif present.get(path) != exported[path]:
            found.append(f"{path} differs from its notebook: edit the notebook, and run `make format`.")
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        regenerate(Path(folder))
        found = differences(Path(folder))
    if found:
        sys.exit("\n".join(found))
    print("The notebooks are clean and their export is current.")


if __name__ == "__main__":
    main()
