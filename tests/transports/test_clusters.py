"""First contact with a cluster, on mock hosts."""

import _ctypes
import ctypes
import importlib.util
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hosts import GPU, ONE_HOST, TWO_HOSTS, Host, Nvml, site
from processes import TORCHRUN, check_ranks, run

import ll_ep
from ll_ep import _groups
from ll_ep._cli import cluster
from ll_ep._jit import cpu
from ll_ep._transports import CudaIpc, Site, gpus, kfd, libraries, networks, nvshmem, rocshmem

needs_cuda_extra = pytest.mark.skipif(
    not importlib.util.find_spec("nvshmem"), reason="the cuda extra is not installed"
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_gpus_without_peer_access_are_named(host):
    message = host.refusal(ONE_HOST)
    assert message.count("the GPUs of rank 0 and rank 1 have no peer access") == 2
    assert "no RDMA device" in message


def test_hosts_without_a_network_are_named(host):
    assert host.refusal(TWO_HOSTS).count("rank 0 (alpha) and rank 1 (beta)") == 2
    assert "openshmem: " in host.refusal(TWO_HOSTS, device=torch.device("cpu"))


def test_nvshmem_is_not_started_where_it_would_exit(host):
    os.environ["NVSHMEM_DISABLE_P2P"] = "1"
    assert "unmapped=True" in host.refusal([site("alpha", 0)] * 2, "nvshmem")
    host.add_rdma("mlx5_core")
    uneven = [site("beta", 7), *ONE_HOST]
    assert "but alpha has 2 and beta has 1" in host.refusal(uneven)


def test_a_start_that_fails_raises(host):
    host.add_rdma("mlx5_core")
    host.starts = False
    with pytest.raises(ll_ep.Error, match=r"NVSHMEM could not start.*NVSHMEM_DEBUG"):
        host.choose(TWO_HOSTS).start()


def starting_without_a_gpu(group):
    device = torch.device("cpu")
    with pytest.raises(ll_ep.Error, match="NVSHMEM could not start"):
        nvshmem.Nvshmem(_groups.wrap(group), device, [Site.here(device)])._initialise()


@needs_cuda_extra
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would start")
def test_the_real_library_raises_too():
    check_ranks(1, starting_without_a_gpu)


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ({"driver": None}, "no RDMA device"),
        ({"driver": "mlx5_core", "state": "1: DOWN"}, "no port of nic0 is active"),
        ({"driver": "mlx5_core", "node": False}, "give the container /dev/infiniband"),
    ],
)
def test_a_device_that_cannot_be_used_is_no_network(host, device, cause):
    host.add_rdma(**device)
    assert cause in host.refusal(TWO_HOSTS)
    os.environ["NVSHMEM_REMOTE_TRANSPORT"] = "ucx"  # the user knows better
    assert host.choose(TWO_HOSTS).name == "nvshmem"


def test_a_missing_libibverbs_is_named(host):
    host.add_rdma("mlx5_core")
    host.libraries.remove("libibverbs.so.1")
    assert "install rdma-core" in host.refusal(TWO_HOSTS)


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("libfabric.so.1", "needs libfabric.so.1"),
        ("libgdrapi.so.2", "EFA needs GDRCopy"),
        ("dev/gdrdrv", "EFA needs GDRCopy"),
    ],
)
def test_what_efa_lacks_is_named(host, missing, cause):
    host.add_rdma("efa")
    assert host.choose(TWO_HOSTS).name == "nvshmem"
    host.libraries.discard(missing)
    (host.root / missing).unlink(missing_ok=True)
    assert cause in host.refusal(TWO_HOSTS)


LEAN = {f"DISABLE_{part}": "1" for part in ("LOCAL_ONLY_PROXY", "NCCL", "NVLS", "MNNVL")}
LEAN["IB_ENABLE_RELAXED_ORDERING"] = "0"
LIBFABRIC = LEAN | {"REMOTE_TRANSPORT": "libfabric"}


@pytest.mark.parametrize(
    ("driver", "settings"),
    [
        ("mlx5_core", LEAN),
        ("efa", LIBFABRIC | {"LIBFABRIC_PROVIDER": "efa"}),
        ("cxi", LIBFABRIC | {"LIBFABRIC_PROVIDER": "cxi", "DISABLE_CUDA_VMM": "1"}),
    ],
)
def test_defaults_fit_the_network(host, driver, settings):
    host.add_file("dev/cxi0") if driver == "cxi" else host.add_rdma(driver)
    assert host.nvshmem_settings(TWO_HOSTS) == settings


@pytest.mark.parametrize("oddity", [None, "aarch64", "data-direct", "no ordering"])
def test_arrivals_are_flushed_only_where_that_does_something(host, oddity):
    host.add_rdma("mlx5_core")
    host.patch(nvshmem.platform, "machine", lambda: oddity if oddity == "aarch64" else "x86_64")
    host.patch(nvshmem.gpus, "orders_rdma_writes", lambda device: oddity != "no ordering")
    host.add_file(
        f"sys/bus/pci/drivers/mlx5_ib/{'0000:08:00.0' if oddity == 'data-direct' else 'bind'}"
    )
    assert host.choose(TWO_HOSTS).needs_flush() == bool(oddity)


def test_the_users_settings_stay(host):
    host.add_rdma("efa")
    os.environ.update(NVSHMEM_DISABLE_NVLS="0", NVSHMEM_REMOTE_TRANSPORT="ucx")
    own = {"DISABLE_NVLS": "0", "REMOTE_TRANSPORT": "ucx"}
    assert host.nvshmem_settings(TWO_HOSTS) == LEAN | own


def test_no_remote_transport_rules_out_only_the_proxies(host):
    host.add_rdma("mlx5_core")
    os.environ["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    assert "needs NVSHMEM_IB_ENABLE_IBGDA=1" in host.refusal(TWO_HOSTS)
    os.environ["NVSHMEM_IB_ENABLE_IBGDA"] = "true"
    assert host.choose(TWO_HOSTS).name == "nvshmem"
    os.environ["NVSHMEM_IB_ENABLE_IBGDA"] = "No"
    host.add_nvlink()
    assert host.choose(TWO_HOSTS).name == "nvshmem"


@pytest.mark.parametrize("has_nic", [False, True])
@pytest.mark.parametrize("prefers_nics", [False, True])
def test_nvlink_between_hosts_yields_only_to_a_nic(host, has_nic, prefers_nics):
    host.add_nvlink()
    if has_nic:
        host.add_rdma("mlx5_core")
    settings = host.nvshmem_settings(TWO_HOSTS, prefers_nics=prefers_nics)
    assert ("DISABLE_MNNVL" in settings) == (has_nic and prefers_nics)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_shim_passes_allow_mnnvl_on(allowed):
    shim = ll_ep.compat.deep_ep.Buffer(None, 0, 2**20, True, allow_mnnvl=allowed, device="cpu")
    assert shim._comm.programs.transport.prefers_nics != allowed
    shim.destroy()


@pytest.mark.parametrize(
    ("nvml", "mapped"),
    [
        (Nvml([0, 1], "write", "atomics"), [True, True]),
        (Nvml([0, 1], "write"), [True, False]),
        (Nvml([0]), [True, False]),
        (None, [True, False]),
    ],
    ids=["NVLink", "PCIe", "unknown", "no NVML"],
)
def test_hidden_gpus_are_tried(host, nvml, mapped):
    host.show_gpus(1, nvml)
    host.patch(CudaIpc, "probe", lambda _: [True, True])
    transport = host.choose(ONE_HOST)
    assert (transport.name, transport.start()) == ("ipc", mapped)


def test_hidden_gpus_that_cannot_be_mapped(host):
    def fail(transport):
        raise ll_ep.Error("no import")

    host.patch(CudaIpc, "probe", fail)
    host.show_gpus(1, Nvml([0, 1]))
    assert host.refusal(ONE_HOST).count("no peer access") == 2
    host.show_gpus(1, Nvml([0]))
    assert "hidden and cannot be mapped (no import)" in host.refusal(ONE_HOST)
    host.show_gpus(1, Nvml([0, 1], "write"))  # NVSHMEM needs no network for these
    assert host.choose(ONE_HOST).name == "nvshmem"


@needs_cuda_extra
@pytest.mark.parametrize(("granularity", "free"), [(None, 2**29 - 1), ("1.5G", 2**30)])
def test_the_memory_guard_counts_in_nvshmems_steps(host, granularity, free):
    from ll_ep._jit.cuda import driver

    host.add_rdma("mlx5_core")
    host.patch(driver, "cuMemGetInfo", lambda: (0, free, 2**36))
    os.environ.update({"NVSHMEM_CUMEM_GRANULARITY": granularity} if granularity else {})
    with pytest.raises(ll_ep.Error, match=r"heap of 1 MB.*NVSHMEM_CUMEM_GRANULARITY"):
        host.choose(TWO_HOSTS).allocate(10**6)


EVERYTHING = "USE_IPC USE_RO USE_GDA GDA_MLX5 GDA_BNXT"
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "2"}
FOR_MLX5 = "`cmake -DUSE_GDA=ON -DUSE_RO=ON -DUSE_IPC=ON -DGDA_MLX5=ON`"


def rocshmems_obstacle(host, options, sites=TWO_HOSTS):
    """For a build with these options, or None for one without its header."""
    host.patch(rocshmem.amdgpu, "rocshmem_bitcode", lambda arch: host.root / "rocm/lib/device.bc")
    if options is not None:
        lines = [
            f"#define {name}" if name in options.split() else f"/* #undef {name} */"
            for name in EVERYTHING.split()
        ]
        host.add_file("rocm/include/rocshmem/rocshmem_config.h", "\n".join(lines))
    return rocshmem.Rocshmem(SimpleNamespace(size=2), GPU, sites).obstacle()


@pytest.mark.parametrize(
    ("options", "driver", "variables", "cause"),
    [
        (EVERYTHING, "bnxt_en", {}, None),
        (EVERYTHING, "ice", {}, "RDMA through ice needs MPI"),
        (EVERYTHING, "ice", MPIRUN, None),
        (EVERYTHING, "ionic", {}, "-DGDA_IONIC=ON"),
        (EVERYTHING, "mlx5_core", {"ROCSHMEM_BACKEND": "ro"}, "ranks that mpirun has started"),
        (EVERYTHING, "mlx5_core", {"ROCSHMEM_BACKEND": "ipc"}, "ROCSHMEM_BACKEND=ipc cannot"),
        (EVERYTHING, "ice", {"ROCSHMEM_BACKEND": "gda", **MPIRUN}, "ROCSHMEM_BACKEND=gda cannot"),
        (EVERYTHING, None, {}, "no RDMA device"),
        ("USE_IPC", "mlx5_core", MPIRUN, FOR_MLX5),
        ("USE_IPC", "ice", MPIRUN, "`cmake -DUSE_RO=ON -DUSE_GDA=OFF`"),
        ("USE_IPC USE_RO", "mlx5_core", MPIRUN, None),
        ("USE_IPC USE_RO", "mlx5_core", {}, FOR_MLX5),
        ("USE_GDA GDA_MLX5", "mlx5_core", {"ROCSHMEM_BACKEND": "ro"}, None),
        ("USE_GDA USE_RO GDA_BNXT", "mlx5_core", MPIRUN, FOR_MLX5),
        (None, "mlx5_core", {}, "rocshmem_config.h is missing"),
    ],
)
def test_rocshmem_is_not_started_where_it_would_exit(host, options, driver, variables, cause):
    host.add_rdma(driver)
    os.environ.update(variables)
    obstacle = rocshmems_obstacle(host, options)
    assert cause in obstacle if cause else obstacle is None


@pytest.mark.parametrize("options", ["USE_IPC", None])
def test_rocshmems_default_build_serves_one_host(host, options):
    assert rocshmems_obstacle(host, options, ONE_HOST) is None


def test_amds_driver_tells_how_hidden_gpus_are_linked(host):
    host.show_gpus(1, None)
    host.patch(gpus, "platform_of", lambda device: "hip")
    host.patch(kfd, "NODES", host.root / "nodes")
    host.add_file("nodes/0/properties", "cpu_cores_count 64\n")
    # From GPU 1: xGMI, PCIe, xGMI without atomics, and xGMI to a GPU that a cgroup withholds.
    for node, kind, flags in [(0, 2, 1), (2, 11, 3), (3, 2, 1), (4, 11, 13), (5, 11, 1)]:
        link = f"type {kind}\nnode_from 1\nnode_to {node}\nflags {flags}\n"
        host.add_file(f"nodes/1/io_links/{node}/properties", link)
    for node in range(1, 5):
        host.add_file(f"nodes/{node}/properties", f"unique_id {0x0123456789ABCDE0 + node}\n")
    host.add_file("nodes/5/name")
    sites = [site("alpha", f"30313233-3435-3637-3839-61626364653{node}") for node in range(1, 6)]
    assert gpus.with_atomics(GPU, 0, sites, [True] * 5) == [True, True, False, False, False]


def empty_library(path):
    subprocess.run([*cpu.compiler(), "-shared", "-xc++", os.devnull, "-o", path], check=True)
    return path


def closing_plug_ins(group, folder):
    names = ("nvshmem_transport_ibrc.so.3", "nvshmem_transport_ibgda.so.3")
    started, failed = (ctypes.CDLL(str(empty_library(folder / name))) for name in names)
    _ctypes.dlclose(failed._handle)
    libraries.pin("nvshmem_transport_")
    _ctypes.dlclose(started._handle)
    assert nvshmem.remote_transports() == ["ibrc"]


def test_libraries_outlast_nvshmems_exit_handlers(tmp_path):
    check_ranks(1, closing_plug_ins, tmp_path)


@needs_cuda_extra
def test_nvshmems_files_are_those_of_the_loaded_library(tmp_path, monkeypatch):
    from ll_ep._jit import nvidia_files

    installed, library = nvidia_files.nvshmem(), tmp_path / "lib/libnvshmem_host.so.3"
    library.parent.mkdir()
    library.symlink_to(nvidia_files.load_nvshmem())
    monkeypatch.setattr(nvidia_files, "load_nvshmem", lambda: library)
    with pytest.raises(ll_ep.Error, match="is not beside the loaded"):
        nvidia_files.nvshmem()
    (archive := library.with_name(installed.archive.name)).touch()
    assert nvidia_files.nvshmem() == (installed.include, archive, installed.version)
    shutil.copytree(installed.include, tmp_path / "include")
    for header in (tmp_path / "include").rglob("nvshmem_version.h"):
        header.write_text(header.read_text().replace("MINOR_VERSION ", "MINOR_VERSION 9"))
    with pytest.raises(ll_ep.Error, match=rf"is NVSHMEM {installed.version}, but the headers"):
        nvidia_files.nvshmem()


def gathering(group):
    entered, gather = [], dist.all_gather_object
    torch.cuda.device_count = lambda: 4
    torch.cuda._exchange_device = lambda index: entered.append(index) or -1
    torch.cuda._maybe_exchange_device = lambda index: entered.pop()
    dist.all_gather_object = lambda values, _, group: gather(values, entered[-1], group)
    devices = ("cuda:3", "cpu", None, "no such device")
    assert [_groups.wrap(group, d).all_gather(None)[0] for d in devices] == [3, -1, -1, -1]


def test_a_group_gathers_on_the_buffers_gpu():
    check_ranks(1, gathering)


def test_doctor_describes_a_cluster(host):
    host.add_rdma("mlx5_core")
    sites = [site(name, f"{name} {gpu}") for name in ("alpha", "beta") for gpu in range(3)]
    members = [cluster.Member(each, networks.find()) for each in sites]
    mapped = [[a.host == b.host for b in sites] for a in sites]
    assert list(cluster.nodes(members))[1] == "beta: ranks 3-5 on 3 GPUs; RDMA through mlx5_core"
    assert next(cluster.paths(mapped)) == "ranks 0-2 map 0-2, and put to 3-5"
    assert list(cluster.advice(members, mapped)) == []
    mapped[0][1] = mapped[1][0] = False
    assert next(cluster.paths(mapped)) == "ranks 0 map 0,2, and put to 1,3-5"
    (link,) = cluster.advice(members, mapped)
    assert "ranks 0 and 1 share a host" in link


@pytest.mark.slow
def test_doctor_under_a_launcher(device):
    result = run([*TORCHRUN, "--nproc-per-node=2", "-m", "ll_ep", "doctor", "--device", device])
    assert result.returncode == 0, result.stderr
    assert "ranks 0-1 map 0-1\na round trip is exact" in result.stdout
    assert f"transport {'shm' if device == 'cpu' else 'ipc'}\n" in result.stdout
