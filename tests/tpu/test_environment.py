"""Hardware detection, the workers' environment and the installation checks, on fake sysfs and /proc trees."""

import errno
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from fastai_xla import install
from fastai_xla.install import check_install, explain_start_failure, xla_info
from fastai_xla.tpu import chips as holders
from fastai_xla.tpu.chips import check_chips_free
from fastai_xla.tpu.hardware import CPU, Hardware, hardware, resolve_cores
from fastai_xla.tpu.variables import THREAD_POOLS, ignored_settings, in_process_env, worker_env

PCI_IDS = {"v2": "0x0027", "v3": "0x0027", "v4": "0x005e", "v5p": "0x0062", "v5e": "0x0063", "v6e": "0x006f"}
V5E_8 = Hardware("TPU", "TPU v5e-8", 8, 1)


def presets(accelerator, chips, hosts="1,1,1", **others):
    return {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": accelerator,
        "TPU_CHIPS_PER_HOST_BOUNDS": chips,
        "TPU_HOST_BOUNDS": hosts,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    } | others


KAGGLE = presets("v5litepod-8", "2,4,1", TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID="0", PJRT_DEVICE="TPU")
POD_HOSTS = [f"127.0.0.{n}" for n in (1, 2, 3, 4)]
PLATFORMS = {
    "kaggle": ("v5e", 8, KAGGLE),
    "colab": ("v5e", 1, presets("v5e-1", "1,1,1", PJRT_DEVICE="TPU")),
    "v3-8": ("v3", 4, presets("v3-8", "2,2,1", TPU_PROCESS_ADDRESSES="local")),
    "pod": (
        "v5e",
        4,
        presets("v5litepod-16", "2,2,1", "2,2,1", TPU_WORKER_HOSTNAMES=",".join(POD_HOSTS), TPU_WORKER_ID="2"),
    ),
    "process bounds": ("v5e", 8, KAGGLE | {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,4,1"}),
    "no worker id": ("v5e", 8, {name: value for name, value in KAGGLE.items() if name != "TPU_WORKER_ID"}),
    "failed look-up": ("v5e", 8, KAGGLE | {"TPU_WORKER_HOSTNAMES": "WARNING: no hostnames found, set them manually"}),
}


class Machine:
    "A fake host, with a network card from the TPUs' vendor and a clean environment."

    def __init__(self, root, patch):
        self.root, self.patch = root, patch
        patch.setattr("fastai_xla.tpu.hardware.PCI_DEVICES", root / "pci")
        patch.setattr(holders, "PROC", root / "proc")
        patch.setattr(holders, "VFIO", root / "vfio")
        for name in list(os.environ):
            if name.startswith(("TPU_", "CLOUD_TPU_", "PJRT_", "XLA_", "LIBTPU_", "FASTAI_XLA_")):
                patch.delenv(name)
        self.set(TPU_SKIP_MDS_QUERY="1")
        self.add_device("nic", device="0x0042")

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, value)

    def add_device(self, name, **files):
        (folder := self.root / "pci" / name).mkdir(parents=True)
        for file, text in {"vendor": "0x1ae0", **files}.items():
            (folder / file).write_text(text + "\n")

    def add_tpu(self, generation, chips, variables=()):
        subsystem = "0x004e" if generation == "v2" else "0x004f"
        for chip in range(chips):
            self.add_device(f"tpu{chip}", device=PCI_IDS[generation], subsystem_device=subsystem)
        self.set(**dict(variables))
        return hardware()

    def add_process(self, pid, holds):
        (folder := self.root / "proc" / str(pid) / "fd").mkdir(parents=True)
        (folder / "0").symlink_to("/dev/null")
        (folder / "7").symlink_to(holds)
        (folder.parent / "cmdline").write_text("python\0train.py\0")

    def install(self, torch="2.9.0", torchvision="0.24.0", torch_xla="2.9.0", libtpu="0.0.21", **more):
        found = dict(fastai="2.8.8", torch=torch, torchvision=torchvision, torch_xla=torch_xla, libtpu=libtpu, **more)
        self.patch.setattr(install, "installed", found.get)
        self.patch.setattr(install, "find_spec", lambda name: name == "libtpu" and libtpu)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (PLATFORMS["kaggle"], V5E_8),
        (PLATFORMS["failed look-up"], V5E_8),
        (PLATFORMS["colab"], Hardware("TPU", "TPU v5e-1", 1, 1)),
        (PLATFORMS["v3-8"], Hardware("TPU", "TPU v3-8", 8, 1)),
        (PLATFORMS["pod"], Hardware("TPU", "TPU v5e-16", 4, 4)),
        (("v6e", 1), Hardware("TPU", "TPU v6e-1", 1, 1)),
        (("v2", 4, {"TPU_HOST_BOUNDS": "2,2,1"}), Hardware("TPU", "TPU v2-32", 8, 4)),
        (("v4", 4, {"TPU_ACCELERATOR_TYPE": "v4-16"}), Hardware("TPU", "TPU v4-16", 4, 2)),
        (("v5p", 4), Hardware("TPU", "TPU v5p", 4, 1, exact=False)),
        (("v5e", 8, {"PJRT_DEVICE": "CPU"}), CPU),
        (("v5e", 0), CPU),
    ],
)
def test_hardware(machine, setup, expected):
    assert machine.add_tpu(*setup) == expected


@pytest.mark.parametrize(("device", "remedy"), [("TPU", "no TPU chip.*PJRT_DEVICE=CPU"), ("CUDA", "'TPU' or 'CPU'")])
def test_a_device_that_is_not_there_is_an_error(machine, device, remedy):
    machine.set(PJRT_DEVICE=device)
    with pytest.raises(RuntimeError, match=remedy):
        hardware()


@pytest.mark.parametrize(
    ("num_cores", "error", "message"),
    [
        (4, ValueError, "has 8 cores"),
        (16, ValueError, "has 8 cores"),
        (0, ValueError, "at least 1"),
        (True, TypeError, "integer"),
        (8.0, TypeError, "integer"),
        ("8", TypeError, "integer"),
    ],
)
def test_impossible_core_counts(num_cores, error, message):
    with pytest.raises(error, match=message):
        resolve_cores(num_cores, V5E_8)


def test_a_slice_of_unknown_size_takes_any_whole_number_of_hosts(machine):
    hw = machine.add_tpu("v4", 4)
    assert [resolve_cores(n, hw) for n in (None, 1, 4, 16)] == [None, 1, 4, 16]
    with pytest.raises(ValueError, match="4 cores on each host"):
        resolve_cores(6, hw)


def test_cpu_workers(machine):
    machine.set(RANK="1", WORLD_SIZE="2", XLA_USE_SPMD="1", XLA_THREAD_POOL_SIZE="2", MINE="x")
    eight = worker_env(CPU, 8)
    wanted = dict(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", XLA_THREAD_POOL_SIZE="8", XLA_ENABLE_PARAM_ALIASING="0")
    assert eight.items() >= {**wanted, "MPLBACKEND": "Agg", "MINE": "x"}.items()
    assert not eight.keys() & {"RANK", "WORLD_SIZE", "XLA_USE_SPMD"}
    assert "XLA_ENABLE_PARAM_ALIASING" not in worker_env(CPU, 1)


def test_tpu_workers_keep_the_other_presets_and_ours_stay_unchanged(machine):
    hw = machine.add_tpu(*PLATFORMS["kaggle"])
    before = dict(os.environ)
    workers = worker_env(hw, 8)
    in_process_env(hw, 1)
    assert dict(os.environ) == before
    assert dict(KAGGLE.items() - workers.items()) == {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"}
    assert "XLA_ENABLE_PARAM_ALIASING" not in workers
    machine.set(TPU_PROCESS_ADDRESSES="localhost:9000,localhost:9001")
    assert worker_env(hw, 8)["TPU_PROCESS_ADDRESSES"] == "localhost:9000,localhost:9001"


@pytest.mark.parametrize("found", [dict(torch="2.11.0", torch_xla=None), dict(torch_tpu="0.2.0")])
def test_a_machine_with_the_successor_is_told_so(machine, capsys, found):
    machine.install(**found)
    install.xla_info()
    told = capsys.readouterr().out
    assert told.count("ends at torch 2.9") == 1 and "TorchTPU" in told and "pip install torch==2.9.0" in told


def test_each_worker_gets_its_share_of_the_threads(machine, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 224)
    machine.set(OMP_NUM_THREADS="4", MKL_NUM_THREADS="224")
    workers = worker_env(V5E_8, 8)
    assert [workers[name] for name in THREAD_POOLS] == ["4", "28", "28", "28"]
    assert worker_env(V5E_8, 8, spmd=True)["MKL_NUM_THREADS"] == "224"


def test_no_compile_cache_is_set_up(machine):
    plain = worker_env(V5E_8, 8)
    assert not [name for name in plain if "XLA" in name and "CACHE" in name]


BARRIER = "xla_tpu_use_enhanced_launch_barrier"


@pytest.mark.parametrize("environment", [worker_env, in_process_env])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", []),
        (f" --{BARRIER}=true", []),  # as `import jax` leaves it
        (f"--a=1 --{BARRIER} --b --{BARRIER}=1 -{BARRIER}=true", ["--a=1", "--b"]),
        (f"--no{BARRIER} --{BARRIER}_timeout=5", [f"--{BARRIER}_timeout=5"]),
    ],
)
def test_the_launch_barrier_is_off_and_other_flags_stay(machine, environment, count, flags, kept):
    hw = machine.add_tpu("v5e", 8, KAGGLE | {"LIBTPU_INIT_ARGS": flags})
    assert environment(hw, count)["LIBTPU_INIT_ARGS"].split() == [*kept, f"--{BARRIER}=false"]


@pytest.mark.parametrize("name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
@pytest.mark.parametrize(("value", "on"), [("1", True), ("true", True), ("2", True), ("0", False), ("false", False)])
def test_the_variables_for_bfloat16_reach_no_run(machine, name, value, on):
    machine.set(**{name: value})
    for hw in (CPU, V5E_8):
        assert name not in worker_env(hw, 8) and in_process_env(hw, 8)[name] is None
    assert [name in text and "to_bf16()" in text for text in ignored_settings()] == [True] * on


@pytest.mark.parametrize("environment", [worker_env, in_process_env])
def test_a_chosen_chip_is_honoured(machine, environment):
    hw = machine.add_tpu("v5e", 8, KAGGLE | {"TPU_VISIBLE_CHIPS": "3"})
    assert environment(hw, 1)["TPU_VISIBLE_CHIPS"] == "3"
    with pytest.raises(RuntimeError, match="TPU_VISIBLE_CHIPS.*num_cores=1"):
        environment(hw, 8)


def test_in_process_on_a_slice_is_one_chip_or_nothing(machine):
    hw = machine.add_tpu(*PLATFORMS["pod"])
    assert in_process_env(hw, 1).items() >= {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_WORKER_HOSTNAMES": "localhost"}.items()
    with pytest.raises(RuntimeError, match="one host.*xla_fit"):
        in_process_env(hw, 16)


# What xmp.spawn does to each process's environment before it starts the runtime. This never starts it.
SPAWN = """
import json, os, sys
from torch_xla._internal import tpu

def configured(environment, configure, *args):
    os.environ.clear()
    os.environ.update(environment)
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    configure(*args)
    return dict(os.environ)

def spawn(environment, chips, cores):
    tpu.num_available_chips = lambda: chips
    if cores == 1:
        return [configured(environment, tpu.configure_one_chip_topology)]
    configured(environment, tpu.version)
    count = tpu.num_local_processes()
    return [configured(environment, tpu.configure_topology, rank, count) for rank in range(count)]

print(json.dumps({name: spawn(*case) for name, case in json.load(sys.stdin).items()}))
"""


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    "Each platform's worker processes, as torch_xla's own topology code sets them up."
    cases = {"untouched": (KAGGLE, 8, 8)}
    for name, (generation, chips, variables) in PLATFORMS.items():
        with pytest.MonkeyPatch.context() as patch:
            hw = Machine(tmp_path_factory.mktemp("host"), patch).add_tpu(generation, chips, variables)
            for key, cores in ((name, resolve_cores(None, hw)), (f"{name}, one core", 1)):
                cases[key] = (worker_env(hw, cores), chips, cores)
    done = subprocess.run(
        [sys.executable, "-c", SPAWN],
        input=json.dumps(cases),
        env=os.environ | presets("v5litepod-8", "2,4,1", PJRT_DEVICE="CPU"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "bounds", "hosts", "tasks"),
    [
        ("kaggle", "2,4,1", ["localhost"], range(8)),
        ("process bounds", "2,4,1", ["localhost"], range(8)),
        ("no worker id", "2,4,1", ["localhost"], range(8)),
        ("failed look-up", "2,4,1", ["localhost"], range(8)),
        ("v3-8", "2,2,1", ["localhost"], range(4)),
        ("pod", "4,4,1", POD_HOSTS, range(8, 12)),
    ],
)
def test_each_worker_gets_its_own_chip_and_knows_the_others(spawned, name, bounds, hosts, tasks):
    workers = spawned[name]
    ports = [worker["TPU_PROCESS_PORT"] for worker in workers]
    assert [int(worker["CLOUD_TPU_TASK_ID"]) for worker in workers] == list(tasks)
    assert [int(worker["TPU_VISIBLE_CHIPS"]) for worker in workers] == list(range(len(tasks)))
    assert len(set(ports)) == len(tasks)
    for worker in workers:
        assert (worker["PJRT_DEVICE"], worker["TPU_PROCESS_BOUNDS"]) == ("TPU", bounds)
        assert worker["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
        assert worker["TPU_PROCESS_ADDRESSES"].split(",") == [f"{host}:{port}" for host in hosts for port in ports]


@pytest.mark.parametrize("name", ["colab", *(f"{name}, one core" for name in PLATFORMS)])
def test_one_core_stands_alone(spawned, name):
    [worker] = spawned[name]
    assert worker["TPU_PROCESS_BOUNDS"] == worker["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
    assert (worker["TPU_VISIBLE_CHIPS"], worker["TPU_WORKER_HOSTNAMES"]) == ("0", "localhost")
    assert not worker.keys() & {"TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"}


def test_kaggles_own_presets_would_make_eight_workers_the_same_one(spawned):
    identities = [(worker["CLOUD_TPU_TASK_ID"], worker["TPU_PROCESS_ADDRESSES"]) for worker in spawned["untouched"]]
    assert identities == [("0", "local")] * 8


@pytest.mark.parametrize("chip", ["/dev/accel0", "/dev/vfio/3"])
def test_the_process_that_holds_a_chip_is_named(machine, chip):
    machine.add_process(4_200_001, chip)
    with pytest.raises(RuntimeError, match=f"(?s)pid 4200001 holds {chip}: python train.py.*kill 4200001"):
        check_chips_free(V5E_8)


@pytest.fixture
def clock(monkeypatch):
    "The time of a wait for chips, which passes only in its pauses. Each pause calls `clock.then`."

    def sleep(seconds):
        clock.now += seconds
        clock.then()

    clock = SimpleNamespace(now=0.0, sleep=sleep, monotonic=lambda: clock.now, then=lambda: None)
    monkeypatch.setattr(holders, "time", clock)
    return clock


def test_holding_a_chip_ourselves_asks_for_a_restart(machine, clock):
    machine.add_process(os.getpid(), "/dev/vfio/0")
    with pytest.raises(RuntimeError, match="This process.*Restart the kernel"):
        holders.Wait().until_free(V5E_8)
    assert not clock.now


def test_only_processes_with_a_chip_count(machine):
    machine.add_process(4_200_002, "/dev/vfio/vfio")
    (machine.root / "proc" / "4200003").mkdir()  # It ended during the search
    check_chips_free(V5E_8)
    machine.add_process(4_200_001, "/dev/vfio/0")
    check_chips_free(CPU)
    with pytest.raises(RuntimeError, match="kill 4200001$"):
        check_chips_free(V5E_8)


def test_a_holder_is_waited_for_with_one_line(machine, clock, capsys):
    machine.add_process(4_200_001, "/dev/vfio/0")
    clock.then = lambda: clock.now == 30 and (machine.root / "proc/4200001/fd/7").unlink()
    holders.Wait().until_free(V5E_8)
    (line,) = capsys.readouterr().out.splitlines()
    assert clock.now == 30 and "busy (held by pid 4200001)" in line and "up to 60 s" in line
    holders.Wait().until_free(V5E_8)
    assert clock.now == 30 and not capsys.readouterr().out


def test_a_holder_that_stays_is_an_error(machine, clock):
    machine.add_process(4_200_001, "/dev/accel0")
    with pytest.raises(RuntimeError, match="kill 4200001$"):
        holders.Wait().until_free(V5E_8)
    assert clock.now == holders.PATIENCE


@pytest.mark.parametrize(("error", "seconds", "waited"), [("EBUSY", 20, 20), ("EBUSY", 999, 60), ("EACCES", 999, 0)])
def test_a_chip_that_is_busy_with_no_holder_is_waited_for(machine, clock, monkeypatch, error, seconds, waited):
    def open_chip(path, flags):
        if clock.now < seconds:
            raise OSError(getattr(errno, error), error)
        return os.open(path, flags)

    (machine.root / "vfio").mkdir()
    (machine.root / "vfio/0").touch()
    monkeypatch.setattr(holders, "os", SimpleNamespace(**vars(os) | {"open": open_chip}))
    holders.Wait().until_free(V5E_8)
    assert clock.now == waited


@pytest.mark.parametrize(
    ("found", "fault", "pins"),
    [
        (("2.9.1", "0.24.1", None), "torch_xla is not installed", ("2.9.1", "0.24.1", "2.9.0")),
        (("2.8.0+cpu", "0.23.0+cpu", "2.9.0"), "needs torch 2.9", ("2.8.0", "0.23.0", "2.8.0")),
        (("2.11.0", "0.26.0", "2.8.1"), "needs torch 2.8", ("2.8.0", "0.23.0", "2.8.1")),
        (("2.9.0", "0.23.0", "2.9.0"), "torchvision 0.23.0 was not built", ("2.9.0", "0.24.0", "2.9.0")),
        (("2.6.0", "0.21.0", "2.6.0"), "needs 2.8 or 2.9", ("2.9.0", "0.24.0", "2.9.0")),
        ((None, None, None), "torch is not installed", ("2.9.0", "0.24.0", "2.9.0")),
    ],
)
def test_a_broken_install_gives_a_command_that_mends_it(machine, found, fault, pins):
    machine.install(*found)
    with pytest.raises(RuntimeError, match=fault) as error:
        check_install(CPU)
    assert str(error.value).endswith("pip install torch=={} torchvision=={} torch_xla=={}".format(*pins))
    machine.install(*pins)
    assert install.problems() == []


def test_a_tpu_needs_libtpu(machine, monkeypatch):
    machine.install("2.8.0", "0.23.0", "2.8.0", libtpu=None)
    check_install(CPU)
    with pytest.raises(RuntimeError, match=r'(?s)libtpu, is not installed.*"libtpu==0\.0\.17\.\*"'):
        check_install(V5E_8)
    # The fall back to the CPU that torch_xla chooses by itself, when it is imported, does not hide the fault.
    hw = machine.add_tpu("v5e", 8, KAGGLE | {"PJRT_DEVICE": "CPU"})
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(RuntimeError, match="libtpu, is not installed"):
        check_install(hw)


def test_a_wrong_library_path_is_named(machine):
    machine.install()
    machine.set(TPU_LIBRARY_PATH=str(machine.root / "libtpu.so"))
    with pytest.raises(RuntimeError, match="TPU_LIBRARY_PATH.*not a file"):
        check_install(V5E_8)


@pytest.mark.parametrize(
    ("stderr", "remedy"),
    [
        ("ImportError: _XLAC.so: undefined symbol: _ZN3c10", "pip install --force-reinstall torch==2.9.0"),
        ("RuntimeError: operator torchvision::nms does not exist", "torchvision==0.24.0"),
        ("TPU initialization failed: open(/dev/vfio/0): Device or resource busy", "Another process holds"),
        ("TPU initialization failed: open(/dev/accel0): Operation not permitted", "Another process holds"),
        ("OSError: libtpu not found", "libtpu==0.0.21.*"),
        ("Unexpected PJRT_Client_Create_Args size: expected 88, got 72", "does not suit"),
        ("ImportError: libpython3.11.so.1.0: cannot open shared object file", "LD_LIBRARY_PATH="),
    ],
)
def test_start_failures_are_explained(machine, stderr, remedy):
    machine.install()
    assert remedy in explain_start_failure(stderr)


def test_xla_info_prints_every_problem_and_raises_none(machine, capsys):
    machine.install(torch="2.8.0")
    machine.set(PJRT_DEVICE="TPU")
    xla_info()
    out = capsys.readouterr().out
    assert out.count("Problem:") == 2 and "no TPU chip" in out and "pip install" in out
    machine.install()
    machine.add_tpu(*PLATFORMS["pod"])
    xla_info()
    assert capsys.readouterr().out.endswith("TPU v5e-16, 4 cores on each of 4 hosts\nNo problems found.\n")


def test_looking_imports_no_framework():
    code = "import sys; from fastai_xla.install import xla_info; xla_info(); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert "fastai_xla.tpu.hardware" in words and not {"torch", "torch_xla", "fastai", "libtpu"} & set(words)
