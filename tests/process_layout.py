"""A launcher with the layout of Kaggle or of a pod slice: one process and one XLA:CPU device for each replica.

XLA:CPU has no collectives between processes, so gloo, on loopback, stands in for those and for the ordinals.
`xmp.spawn`, `MpDeviceLoader` and `xm.mesh_reduce` are torch_xla's own. gloo reads the tensors that it sums, so
training steps are traced here, not replayed.
"""

import datetime
import os
from types import SimpleNamespace

STORE, HOST, HOSTS = "LAYOUT_STORE", "LAYOUT_HOST", "LAYOUT_HOSTS"
LAUNCHER = "from process_layout import main"


def main(address, *others):
    cores, host, hosts = (int(os.environ.get(*pair)) for pair in (("CPU_NUM_DEVICES",), (HOST, 0), (HOSTS, 1)))
    os.environ.update(CPU_NUM_DEVICES="1", GLOO_SOCKET_IFNAME="lo")
    del os.environ["XLA_ENABLE_PARAM_ALIASING"]  # as on a TPU
    store = os.environ[STORE] + (address if hosts == 1 else "")

    import torch
    import torch.distributed as dist
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr
    from torch_xla._internal import pjrt

    from fastai_xla.workers import server

    def join(local_rank, local_cores):
        rank = host * local_cores + local_rank
        dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=5), cores, rank)
        xr.world_size, xr.global_ordinal = (lambda: cores), (lambda: rank)

    def all_reduce(reduce_type, tensors, scale=1.0):
        assert reduce_type == xm.REDUCE_SUM
        flat = torch.cat([t.detach().reshape(-1) for t in tensors]).cpu()
        dist.all_reduce(flat)
        for t, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            with torch.no_grad():
                t.copy_(total.view(t.shape).to(t.device) * scale if scale != 1 else total.view(t.shape).to(t.device))

    def all_gather(t):
        parts = [torch.empty(t.shape, dtype=t.dtype) for _ in range(cores)]
        dist.all_gather(parts, t.cpu())
        return torch.cat(parts).to(t.device)

    chips = SimpleNamespace(physical_chip_count=lambda: cores // hosts, configure_multiprocess=join)
    pjrt.plugins = SimpleNamespace(using_dynamic_plugins=lambda: True, default=lambda: chips)
    xm.all_reduce, xm.all_gather = all_reduce, all_gather
    server.main(address, *others)
