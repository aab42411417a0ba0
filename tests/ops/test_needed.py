"""A replacement whose fault torch_xla has mended should be deleted. These tests say which."""

import witnesses
from helpers import *

from fastai_xla.ops import registry, replacing  # noqa: F401  (it fills the registry)

TESTED_ELSEWHERE = {  # these mend no single call on XLA:CPU
    *("read", "to_cpu", "to", "set_item"),  # they are about two graphs, or a graph that reuses its inputs' memory
    *("backward", "across_cores"),  # they put other work in place
    *("affine_grid", "by_the_tpus_kernel"),  # only a TPU differs
}


def test_every_replacement_has_a_witness():
    entries = [entry for entry in registry.REGISTRY if entry.role != registry.Role.REWRITES]  # those serve replay
    assert {entry.function.__name__ for entry in entries} == witnesses.WITNESSES.keys() | TESTED_ELSEWHERE


def test_every_replacement_is_still_needed():
    environ = os.environ | {"PJRT_DEVICE": "CPU"}
    done = subprocess.run([sys.executable, witnesses.__file__], capture_output=True, text=True, env=environ)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert not {name: verdicts for name, verdicts in found.items() if verdicts[1] >= verdicts[0]}
