"""A lane is one way of starting a server, and what that must be seen to do."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Engine:
    program: str
    flags: str  # with places for the model, the ranks and some ports
    environment: dict[str, str]
    one_gpu_flags: str
    one_gpu_environment: dict[str, str]


# Attention and sampling use Triton and PyTorch, which need no further libraries.
VLLM = Engine(
    program="-m vllm.entrypoints.cli.main serve",
    flags="""{model} --host 127.0.0.1 --port {ports[0]} --served-model-name tiny
        --data-parallel-size {ranks} --enable-expert-parallel --api-server-count 1
        --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {ports[1]}
        --max-model-len 4096 --max-num-seqs 8 --no-enable-prefix-caching
        --kv-cache-memory-bytes 200000000 --gpu-memory-utilization 0.05
        --attention-backend TRITON_ATTN --distributed-executor-backend uni
        --kernel-config.enable_jit_warmup=false --kernel-config.enable_cutedsl_warmup=false
        --kernel-config.enable_flashinfer_autotune=false""",
    environment={
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "VLLM_PORT": "{ports[2]}",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_SERVER_DEV_MODE": "1",  # serves /sleep and /wake_up
    },
    one_gpu_flags="--disable-nccl-for-dp-synchronization",
    one_gpu_environment={"VLLM_DISABLE_PYNCCL": "1"},
)
SGLANG = Engine(
    program="-m sglang.launch_server",
    flags="""--model-path {model} --host 127.0.0.1 --port {ports[0]} --served-model-name tiny
        --tp-size {ranks} --attn-dp-size {ranks} --enable-dp-lm-head --moe-dense-tp-size 1
        --dist-init-addr 127.0.0.1:{ports[1]} --context-length 4096 --max-running-requests 16
        --max-total-tokens 16384 --mem-fraction-static 0.9 --disable-radix-cache
        --attention-backend triton --sampling-backend pytorch --grammar-backend none
        --cuda-graph-bs-decode 1 8""",
    environment={
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    },
    one_gpu_flags="--disable-custom-all-reduce",
    one_gpu_environment={"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"},
)
ENGINES = {"vllm": VLLM, "sglang": SGLANG}


@dataclass(frozen=True)
class Lane:
    engine: str
    flags: str
    shows: Sequence[str]  # the witness must have seen these while the server answered
    model: str = "bf16"
    ranks: int = 2
    environment: dict[str, str] = field(default_factory=dict)
    hosts: int = 1  # more are emulated, on one GPU
    is_timed: bool = False

    @property
    def sleeps(self) -> bool:
        return "--enable-sleep-mode" in self.flags

    def command(self, python: str, model: Path, ports: Sequence[int], one_gpu: bool) -> list[str]:
        engine, rig = ENGINES[self.engine], []
        flags = engine.flags.format(model=shlex.quote(str(model)), ranks=self.ranks, ports=ports)
        flags += f" {self.flags} {engine.one_gpu_flags * one_gpu}"
        if self.hosts > 1:  # without MPS, where a small share of a GPU makes GEMMs go wrong
            rig = [TOOLS / "softnet/with-softnet", self.ranks, self.ranks // self.hosts]
        elif self.is_timed and one_gpu:  # or each rank would wait for the other's time slice
            rig = [TOOLS / "with-mps", self.ranks]
        return [*map(str, rig), python, *engine.program.split(), *shlex.split(flags)]

    def variables(self, ports: Sequence[int], one_gpu: bool) -> dict[str, str]:
        engine = ENGINES[self.engine]
        own = {name: value.format(ports=ports) for name, value in engine.environment.items()}
        if one_gpu:
            own |= engine.one_gpu_environment | {"SERVERS_ONE_GPU": "1"}
        if self.is_timed:
            own["SERVERS_TIME_STEPS"] = "1"
        return os.environ | _EVERYWHERE | own | self.environment


_EVERYWHERE = {
    "LL_EP": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_LOW, _HIGH, _V2 = (
    f"--all2all-backend deepep_{name}" for name in ("low_latency", "high_throughput", "v2")
)
_EAGER = "--enforce-eager"
_GRAPHS = """-cc '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[1,8]}'"""
_USUAL_GRAPHS = """-cc '{"cudagraph_capture_sizes":[1,8,64]}'"""  # only fewer, to start sooner
_DBO = "--enable-dbo --dbo-decode-token-threshold 2 --dbo-prefill-token-threshold 16"
_EPLB = """--enable-eplb --eplb-config '{"num_redundant_experts":2,"window_size":4,
    "step_interval":8,"communicator":"torch_gloo","use_async":false}'"""
_WHOLE_PROMPTS = "--max-num-batched-tokens 4096"
_SMALL_HEAP = {"VLLM_DEEPEP_BUFFER_SIZE_MB": "32"}
_INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
_AUTO = "--moe-a2a-backend deepep"
_NO_GRAPHS = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

LANES = {
    "vllm-graphs": Lane("vllm", f"{_LOW} {_GRAPHS}", ["replay", "dispatch_whole", "hidden 1152"]),
    "vllm-compiled": Lane("vllm", f"{_LOW} {_USUAL_GRAPHS}", ["replay", "compiled pieces"]),
    "vllm-breakable": Lane(
        "vllm",
        f"{_LOW} {_USUAL_GRAPHS}",
        ["replay", "broken graph"],
        environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"},
    ),
    "vllm-wide": Lane(
        "vllm", f"{_LOW} {_GRAPHS}", ["replay", "hidden 2048"], "wide", is_timed=True
    ),
    "vllm-fp8": Lane("vllm", f"{_LOW} {_GRAPHS}", ["replay", "fp8 rows"], "fp8"),
    "vllm-overlap": Lane("vllm", f"{_LOW} {_GRAPHS} {_DBO}", ["overlapped replay", "overlap"]),
    "vllm-eplb": Lane(
        "vllm",
        f"{_LOW} {_EAGER} {_EPLB}",
        ["experts moved", "local sums"],
        environment={"LL_EP_REDUCE": "local"},
    ),
    "vllm-sleep": Lane("vllm", f"{_LOW} {_GRAPHS} --enable-sleep-mode", ["replay"]),
    "vllm-throughput": Lane(
        "vllm",
        f"{_HIGH} {_EAGER} {_DBO} {_WHOLE_PROMPTS}",
        ["several rounds", "overlap", "hidden 1152"],
        environment=_SMALL_HEAP,
    ),
    "vllm-v2": Lane(
        "vllm", f"{_V2} {_GRAPHS} {_WHOLE_PROMPTS}", ["replay", "batch", "hidden 1152"]
    ),
    "vllm-v2-fp8": Lane("vllm", f"{_V2} {_GRAPHS} {_WHOLE_PROMPTS}", ["replay", "fp8 rows"], "fp8"),
    **{
        f"vllm-invariant-{ranks}": Lane(
            "vllm", f"{_LOW} {_EAGER}", ["combine_whole"], ranks=ranks, environment=_INVARIANT
        )
        for ranks in (2, 4)
    },
    "vllm-hosts": Lane(
        "vllm",
        f"{_LOW} {_GRAPHS}",
        ["replay", "node sums", "combine_relay"],
        ranks=4,
        environment={"LL_EP_TRANSPORT": "nvshmem"},
        hosts=2,
    ),
    "sglang-auto": Lane("sglang", _AUTO, ["replay", "batch", "fp8 rows"], "fp8"),
    "sglang-overlap": Lane(
        "sglang",
        f"{_AUTO} --enable-two-batch-overlap {_NO_GRAPHS}",
        ["overlap", "batch", "local sums"],
        "fp8",
        environment={"LL_EP_REDUCE": "local"},
    ),
    "sglang-low-latency": Lane(
        "sglang",
        f"{_AUTO} --deepep-mode low_latency --chunked-prefill-size 256",
        ["replay", "dispatch_whole"],
        "fp8",
    ),
    "sglang-v2": Lane(
        "sglang",
        "--moe-a2a-backend deepep_v2 --chunked-prefill-size 2048",
        ["replay", "batch", "fp8 rows"],
        "fp8",
        environment={"SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "2048"},
    ),
}


def named(names: Sequence[str]) -> list[str]:
    """An engine's name stands for all its lanes."""
    return [name for name, lane in LANES.items() if name in names or lane.engine in names]
