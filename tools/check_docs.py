"""Fail if the built manual has a dead link or quotes a message that is gone, or if README.md is stale. Needs Quarto."""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "_docs"


def dead_links() -> Iterator[str]:
    for page in sorted(SITE.rglob("*.html")):
        for link in sorted(set(re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]+)"', page.read_text()))):
            url = urlsplit(link)
            if url.scheme:
                continue
            target = page.parent / unquote(url.path) if url.path else page
            if not target.is_file() or (url.fragment and f'id="{unquote(url.fragment)}"' not in target.read_text()):
                yield f"{page.relative_to(ROOT)} has a dead link: {link}"
    for path in re.findall(r"\]\(([^#:)]+)[#)]", (ROOT / "README.md").read_text()):
        if not (ROOT / path).is_file():
            yield f"README.md has a dead link: {path}"


def lost_messages() -> Iterator[str]:
    "Troubleshooting's headings quote the library, with … for what varies, up to its section on other libraries."
    nodes = (node for module in ROOT.glob("fastai_xla/**/*.py") for node in ast.walk(ast.parse(module.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    ours = (ROOT / "nbs/guide/troubleshooting.md").read_text().partition("\n## From ")[0]
    for message in re.findall(r"^### `(.+)`$", ours, flags=re.MULTILINE):
        if not all(part.strip() in strings for part in message.split("…")):
            yield f"nbs/guide/troubleshooting.md quotes a message that the library no longer has: {message}"


def stale_readme() -> Iterator[str]:
    def content(root: Path) -> str:
        "Without the padding, which differs between versions of Quarto."
        return re.sub(r"\s+|-{2,}", "", (root / "README.md").read_text())

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "nbs", copy / "nbs", ignore=shutil.ignore_patterns(".*"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        done = subprocess.run(
            [Path(sys.executable).with_name("nbdev-readme")], cwd=copy, capture_output=True, text=True
        )
        if done.returncode:
            yield f"nbdev-readme failed:\n{done.stderr}"
        elif content(copy) != content(ROOT):
            yield "README.md differs from nbs/index.ipynb: edit the notebook, and run `make readme`."


def main() -> None:
    if found := [*dead_links(), *lost_messages(), *stale_readme()]:
        sys.exit("\n".join(found))
    print("The manual is in _docs. Its links, its quoted messages and README.md are current.")


if __name__ == "__main__":
    main()
