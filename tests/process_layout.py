"""A launcher with the layout of Kaggle or of a pod slice: one process and one XLA:CPU device for each replica.

XLA:CPU has no collectives between processes, so `shared_sum.c` stands in for them, as a custom call inside the graph.
Like a TPU's, it is traced lazily, runs whenever its graph does, and waits for every core. So steps are replayed here,
with their weights updated in place, and the collectives that each core has executed can be counted. `xmp.spawn`,
`MpDeviceLoader` and `xm.mesh_reduce` are torch_xla's own.
"""

import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

STORE, HOST, HOSTS = "LAYOUT_STORE", "LAYOUT_HOST", "LAYOUT_HOSTS"
LAUNCHER = "from process_layout import main"


def executed():
    "Inside a call, the sizes of the collectives that this core has executed so far."
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops()
    library = ctypes.CDLL(None)
    return [library.executed_size(i) for i in range(library.executed())]


def register(name, function):
    "Make `function` a custom call of XLA:CPU. torch_xla offers that for CUDA alone, so go to XLA's registry."
    import _XLAC

    symbols = subprocess.run(
        ["nm", "--defined-only", "--no-sort", _XLAC.__file__], capture_output=True, check=True
    ).stdout
    symbols = b"".join(line for line in symbols.splitlines(True) if b"CallTargetRegistry" in line or b"PyInit" in line)

    def offset(name):
        return int(re.search(rb"(\w{16}) . " + name + rb"\n", symbols)[1], 16)

    base = ctypes.cast(ctypes.CDLL(_XLAC.__file__).PyInit__XLAC, ctypes.c_void_p).value - offset(b"PyInit__XLAC")
    registry = ctypes.CFUNCTYPE(ctypes.c_void_p)(base + offset(b"_ZN3xla24CustomCallTargetRegistry6GlobalEv"))()

    class String(ctypes.Structure):  # std::string, to read from
        _fields_ = [("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2)]

    add = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(
        base + offset(rb"_ZN3xla24CustomCallTargetRegistry8Register\w+")
    )
    add(registry, ctypes.byref(String(name, len(name))), function, ctypes.byref(String(b"Host", 4)))


def main(address, *others):
    cores, host, hosts = (int(os.environ.get(*pair)) for pair in (("CPU_NUM_DEVICES",), (HOST, 0), (HOSTS, 1)))
    os.environ["CPU_NUM_DEVICES"] = "1"
    del os.environ["XLA_ENABLE_PARAM_ALIASING"]  # as on a TPU
    store = os.environ[STORE] + (address if hosts == 1 else "")

    import torch
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr
    from torch_xla._internal import pjrt
    from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

    from fastai_xla.workers import server

    built = f"{store}-{host}.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("shared_sum.c")], check=True)
    library = ctypes.CDLL(built, ctypes.RTLD_GLOBAL)
    register(b"shared_sum", library.shared_sum)
    with open(store, "a+b") as file:
        file.truncate(library.shared_bytes())
        memory = (ctypes.c_char * library.shared_bytes()).from_buffer(mmap.mmap(file.fileno(), 0))

    def join(local_rank, local_cores):
        rank = host * local_cores + local_rank
        library.join(memory, rank, cores)
        xr.world_size, xr.global_ordinal = (lambda: cores), (lambda: rank)

    def in_order(t, real=xm.all_reduce):
        "XLA:CPU runs independent custom calls at once. Its own all-reduce, on this one device, puts them in order."
        return real(xm.REDUCE_SUM, [t])[0]

    def summed(tensors):
        floats = tensors[0].is_floating_point()
        flat = torch.cat([t.detach().reshape(-1) for t in tensors]).to(torch.float32 if floats else torch.int32)
        header = torch.tensor([len(flat), floats], dtype=torch.int32).to(flat.device)
        operands = [header, in_order(flat)]
        total = stablehlo_custom_call(operands, "shared_sum", [flat.shape], [flat.dtype], True, api_version=1)
        parts = in_order(total).split([t.numel() for t in tensors])
        return [part.view(t.shape).to(t.dtype) for t, part in zip(tensors, parts, strict=True)]

    def all_reduce(reduce_type, inputs, scale=1.0):
        assert reduce_type == xm.REDUCE_SUM
        alone = isinstance(inputs, torch.Tensor)
        assert all(t.itemsize >= 4 for t in ([inputs] if alone else inputs)), "XLA:CPU's own would corrupt the heap"
        totals = [total * scale if scale != 1 else total for total in summed([inputs] if alone else inputs)]
        if alone:
            return totals[0]
        with torch.no_grad():
            return [t.copy_(total) for t, total in zip(inputs, totals, strict=True)]

    def all_gather(t):
        mine = (torch.arange(cores) == xr.global_ordinal()).to(t.device, t.dtype).view(-1, *[1] * t.ndim)
        return summed([mine * t])[0].flatten(0, 1)

    chips = SimpleNamespace(physical_chip_count=lambda: cores // hosts, configure_multiprocess=join)
    pjrt.plugins = SimpleNamespace(using_dynamic_plugins=lambda: True, default=lambda: chips)
    xm.all_reduce, xm.all_gather = all_reduce, all_gather
    server.main(address, *others)
