"""Every remedy that the manual or a message prints as code runs as printed.

A remedy is a fenced block, or text in backticks that calls, imports, sets or indexes something. It may use what
`fastai.vision.all` and `fastai_xla.all` export, the names in `GIVEN`, and the methods of `learn` and of a tensor.
"""

import ast
import builtins
import shlex

from helpers import *
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / f"nbs/guide/{name}.md" for name in ("limits", "troubleshooting", "speed")]
FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")
GIVEN = """
from fastai.vision.all import *
from fastai_xla.all import *

x = torch.ones(1, requires_grad=True)
loss, mask, attention_mask = torch.rand(4), torch.rand(4) >= 0, torch.ones(2, 4)
pred, y, i = torch.rand(4, 3), torch.tensor([0, 2, 1, 2]), 0
"""


def messages():
    "The library's strings, but for its docstrings. An f-string's fields become an ellipsis, which does not parse."
    for path in ROOT.glob("fastai_xla/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):  # parents come first
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
            elif isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
                node.values = []
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def spans():
    "Whatever is in backticks, outside blocks and headings: those quote errors."
    texts = [re.sub(r"(?m)^#.*", "", FENCE.sub("", page.read_text())) for page in PAGES]
    return sorted({" ".join(span.split()) for text in [*texts, *messages()] for span in re.findall("`([^`]+)`", text)})


def blocks(language):
    found = (block for page in PAGES for block in FENCE.findall(page.read_text()))
    return [textwrap.dedent(code) for kind, code in found if kind == language]


def is_remedy(code):
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:
        return False
    acts = any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom | ast.Subscript) for node in nodes)
    return acts and "…" not in code


def run_remedy(code, learn):
    names = {"learn": learn}
    exec(GIVEN, names)
    if (method := re.match(r"(\w+)\(", code)) and method[1] not in names | vars(builtins):
        code = f"{'learn' if hasattr(learn, method[1]) else 'x'}.{code}"
    try:
        exec(code, names)
    except RuntimeError as error:
        if "needs libtpu, which is not installed" not in str(error):
            raise


def run_remedies():
    "In a process of its own, since they change its settings. Each has a new learner, or one that has had a run."
    inline = [f"x{span}" if span.startswith(".") else span for span in spans()]
    (trained := learner()).xla_fit(1)
    failed, remedies = {}, [*filter(is_remedy, inline), *blocks("python")]
    for code in remedies:
        try:
            run_remedy(code, trained if "xla_report" in code else learner())
        except Exception as error:
            failed[code] = repr(error)
    assert not failed, failed
    assert {"learn.summary()", "x.float()", "from_xla()"} <= set(remedies)
    assert sys.modules["torch_xla.backends"].get_mat_mul_precision() == "highest"


@full
def test_the_python_runs():
    run_script("from test_manual import run_remedies; run_remedies()")


def test_the_keywords_exist():
    from transformers import DataCollatorWithPadding

    functions = Learner.xla_fit, Learner.to_xla, Learner.xla_check, DataLoader.__init__, F.embedding, XLAResume
    functions += DataCollatorWithPadding, F.elu, torch.autograd.grad, torch.optim.Adam
    known = {name for function in functions for name in inspect.signature(function).parameters}
    printed = {found[1] for span in spans() if (found := re.fullmatch(r"([a-z_]+)=\w+", span))}
    assert "sync_bn" in printed and not printed - known


def test_the_commands_run_or_name_valid_requirements():
    "Nothing is installed."
    commands = [shlex.split(line) for text in [*blocks("sh"), *spans()] for line in text.splitlines() if is_ours(line)]
    assert {command[0] for command in commands} == {"python", "pip"}
    for program, *arguments in commands:
        if program == "python":
            assert subprocess.check_output([sys.executable, *arguments])
        else:
            assert all(Requirement(word).name for word in arguments[1:] if not word.startswith("-"))


def is_ours(command):
    return command.startswith(("python -c ", "pip install ")) and "…" not in command
