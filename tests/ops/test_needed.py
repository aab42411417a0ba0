"""A replacement whose fault torch_xla has mended should be deleted. These tests say which."""

import witnesses
from helpers import *

from fastai_xla.ops import registry, replacing  # noqa: F401  (it fills the registry)

TESTED_ELSEWHERE = {  # these mend no single call on XLA:CPU
    *("read", "to_cpu", "to", "set_item"),  # they are about two graphs, or a graph that reuses its inputs' memory
    *("backward", "across_cores"),  # they put other work in place
    *("affine_grid", "by_the_tpus_kernel"),  # only a TPU differs
    "with_autocast",  # the CPU has no such autocast to compare with
}
FOR_SHAPES_OR_MEMORY = ("attention", "experts", "routing")  # the tests of these modules count what they save


def test_every_replacement_has_a_witness():
    entries = [entry for entry in registry.REGISTRY if entry.role < registry.Role.REWRITES]  # others mend no fault
    functions = [entry.function for entry in entries if not entry.function.__module__.endswith(FOR_SHAPES_OR_MEMORY)]
    assert {function.__name__ for function in functions} == witnesses.WITNESSES.keys() | TESTED_ELSEWHERE


def test_every_replacement_is_still_needed():
    environ = os.environ | {"PJRT_DEVICE": "CPU"}
    done = subprocess.run([sys.executable, witnesses.__file__], capture_output=True, text=True, env=environ)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert not {name: verdicts for name, verdicts in found.items() if verdicts[1] >= verdicts[0]}
