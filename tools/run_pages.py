"""Run pages of the manual in a Jupyter kernel, and store the outputs that the site shows."""

import argparse
import subprocess
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def is_content(output: nbformat.NotebookNode) -> bool:
    "False for warnings, which name this machine's paths, and for a progress bar's style sheet and emptied display."
    html = "".join(output.get("data", {}).get("text/html", "no HTML").split())
    return output.get("name") != "stderr" and html not in ("", "<div></div>") and not html.startswith("<style>")


def run(page: Path) -> None:
    notebook = nbformat.read(page, as_version=4)
    resources = {"metadata": {"path": page.parent}}
    NotebookClient(notebook, resources=resources, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_content, cell.outputs))
    nbformat.write(notebook, page)
    subprocess.run([Path(sys.executable).with_name("nbdev-clean"), "--fname", page], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path)
    for page in parser.parse_args().pages:
        run(page)


if __name__ == "__main__":
    main()
