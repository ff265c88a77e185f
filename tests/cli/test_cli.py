"""The ll-ep command."""

import json
import os
import re
import sys

import pytest
import torch
from helpers import SMALL, tokens
from processes import MPIRUN, TORCHRUN, needs_mpi, run
from safetensors.torch import save_file

import ll_ep
from ll_ep._abi.formats import PLAIN
from ll_ep._calls import Combine, Dispatch
from ll_ep._cli import main, soak

LL_EP = [sys.executable, "-m", "ll_ep"]
SHAPE = ["--experts=10", "--hidden=384", "--top-k=3", "--max-tokens=8"]
VERIFY = ["verify", *SHAPE, "--tokens=70"]
RELAY = ["--ranks-per-node=3", "--route=relay"]
BENCH = ["bench", *SHAPE, "--tokens", "1,8", "--iterations=2", "--repeats=3"]
EVEN = ["--experts=16"]  # mirrors need as many on each of their 8 ranks
OPTIONS = [
    ["--reduce=local", "--combine-quant=fp8", "--quant=nvfp4", "--max-sms=5"],
    ["--layout=packed", "--alignment=8", "--quant=mxfp8"],
    ["--layout=rank", "--prequantized", "--combine-input", "--quant=fp8"],
]


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return call


@pytest.mark.parametrize("dimensions", [3, 2], ids=["calls", "batches"])
def test_the_soak_passes_and_notices_one_wrong_bit(cli, monkeypatch, device, dimensions):
    flags = [*VERIFY, "--transport=local", "--ranks=4", f"--device={device}", "--mode=known"]
    assert re.search("soak +bit-exact +256 round trips", cli(*flags, "--soak=200").out)
    run_experts = soak.Burst._run_experts

    def flawed(burst, buffer, recv):
        y = run_experts(burst, buffer, recv)
        y.view(torch.int16).flatten(0, -2)[:1, 7] ^= buffer.rank == 3 and y.ndim == dimensions
        return y

    monkeypatch.setattr(soak.Burst, "_run_experts", flawed)
    output = cli(*flags, "--soak=100", status=1)
    assert re.search(r"round \d+: combine on rank \d, token \d, experts .*8.*channel 7", output.err)


def test_the_soak_of_a_process_checks_synchronous_calls_too(cli, monkeypatch, device):
    combine = ll_ep.Buffer.combine

    def flawed(buffer, y, recv, *, async_op, **options):
        return combine(buffer, y if async_op else -y, recv, async_op=async_op, **options)

    monkeypatch.setattr(ll_ep.Buffer, "combine", flawed)
    flags = ["--ranks=1", f"--device={device}", "--mode=known", "--soak=64"]
    assert re.search(
        "known values +bit-exact.*\nsoak +MISMATCH", cli(*VERIFY, *flags, status=1).out
    )


def digest_in(text):
    (digest,) = re.findall(r"digest ([0-9a-f]{32})", text)
    return digest


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def digest(cli):
    return digest_in(cli(*VERIFY, "--ranks=1", "--device=cpu").out)


def test_the_digest_follows_the_tokens_alone(cli, digest, device):
    in_process = [*VERIFY, "--transport=local", "--ranks=4", f"--device={device}"]
    assert digest_in(cli(*in_process).out) == digest
    assert digest_in(cli(*in_process, "--unmapped=1,3").out) == digest
    assert digest_in(cli(*in_process, *RELAY).out) == digest
    assert digest_in(cli(*in_process, *RELAY, "--reduce=node", "--soak=20").out) != digest
    assert digest_in(cli(*in_process, *RELAY, "--batch", "--max-send-sms=1").out) == digest
    assert digest_in(cli(*in_process, "--batch", "--layout=dense").out) != digest
    assert digest_in(cli(*in_process, "--seed=1").out) != digest


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(LL_EP, id="own"),
        pytest.param([*TORCHRUN, "--nproc-per-node=4", "-m", "ll_ep"], id="torchrun"),
        pytest.param([*MPIRUN, "-n", "4", *LL_EP], id="mpirun", marks=needs_mpi),
    ],
)
def test_verify_under_each_launcher(digest, device, launcher):
    output = succeeded(run([*launcher, *VERIFY, "--ranks=4", "--soak=8", f"--device={device}"]))
    assert f"over {'shm' if device == 'cpu' else 'ipc'}" in output
    assert digest_in(output) == digest


@pytest.mark.parametrize(
    ("region", "kind", "message"),
    [
        (
            "dispatch_inbox",
            Dispatch,
            r"rank 2, expert \d+, token \d+ of rank \d, channel 5: got",
        ),
        ("combine_inbox", Combine, r"rank 2, token \d+, experts \[.*\], channel 5: got"),
    ],
)
def test_verify_fails_on_corrupted_data(cli, monkeypatch, device, region, kind, message):
    address = kind._address_receive

    def corrupting(call, table):
        comm, layout = call.kernels.comm, call.kernels.layout
        if comm.rank == 2:
            area, row = layout.heap[region], layout.row_layouts[PLAIN]
            stride = row.token_stride if region == "dispatch_inbox" else row.stride
            comm.memory[area.offset + 10 : area.end : stride] ^= 4
        address(call, table)

    monkeypatch.setattr(kind, "_address_receive", corrupting)
    for mode in ("known", "reference"):
        flags = ["--transport=local", "--ranks=4", f"--device={device}", f"--mode={mode}"]
        output = cli(*VERIFY, *flags, "--quant=none", status=1)
        assert "MISMATCH" in output.out and "digest" not in output.out
        assert re.search(message, output.err)


def test_a_batch_is_timed_on_a_heap_that_does_not_grow(cli, device):
    flags = [*BENCH, "--transport=local", "--ranks=4", f"--device={device}", "--layout=dense"]
    assert "only with --batch" in cli(*flags, status=2).err
    report = json.loads(cli(*flags, "--batch", "--tokens=8,50", "--json").out)
    short, long = report["results"]
    assert report["batch"] and short["heap_bytes"] == long["heap_bytes"]
    assert long["wire_bytes"]["combine"] > 3 * short["wire_bytes"]["combine"]


@pytest.fixture
def trace(tmp_path, rng):
    def save(metadata=None, **changes):
        tensors = tokens(SMALL, 50, rng)._asdict() | changes
        tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save_file(tensors, tmp_path / "t.safetensors", metadata or {"num_experts": "10"})
        return f"--trace={tmp_path / 't.safetensors'}"

    return save


def test_traces(cli, trace):
    flags = [trace(), "--max-tokens=8", "--transport=local", "--device=cpu"]
    outputs = [cli("verify", *flags, f"--ranks={ranks}").out for ranks in (1, 4)]
    assert "50 tokens" in outputs[0] and digest_in(outputs[0]) == digest_in(outputs[1])
    assert "trace routing" in cli("bench", *flags, "--ranks=4", "--tokens=8", "--repeats=2").out


def test_bad_traces(cli, trace, tmp_path):
    for changes, message in [
        ({"x": None}, "lacks ['x']"),
        ({"x": torch.ones(49, 384)}, "shapes [[49, 384]"),
        ({"x": torch.ones(50, 0)}, "at least one channel"),
        ({"topk_idx": torch.ones(50, 0).long(), "topk_weights": torch.ones(50, 0)}, "one choice"),
        ({"topk_idx": torch.ones(50, 3)}, "topk_idx is torch.float32"),
        ({"topk_idx": torch.full((50, 3), 10)}, "names expert 10"),
        ({"metadata": {"model": "x"}}, "pass --experts"),
    ]:
        assert message in cli("verify", trace(**changes), status=2).err
    assert "has 384" in cli("verify", trace(), "--hidden=5", status=2).err
    assert "no such file" in cli("verify", "--trace", tmp_path / "none", status=2).err
    assert "not a safetensors file" in cli("verify", "--trace", __file__, status=2).err


def assert_is_report(report, halves=True):
    assert [result["tokens"] for result in report["results"]] == [1, 8]
    for result in report["results"]:
        assert {"round_trip", "dispatch", "combine", "baseline"} <= result["us"].keys()
        assert ("combine_send" in result["us"]) == halves
        assert all(0 < time["p50"] <= time["p99"] for time in result["us"].values())
        sizes = {**vars(SMALL), "world_size": report["world_size"]}
        assert result["heap_bytes"] == ll_ep.Buffer.heap_bytes(**sizes)


@pytest.mark.parametrize(
    ("device", "method"),
    [("cpu", "phased"), ("cpu", "solo")]
    + [pytest.param("cuda", m, marks=pytest.mark.gpu) for m in ("phased", "solo", "concurrent")],
)
def test_bench_in_one_process(cli, tmp_path, device, method):
    flags = [f"--device={device}", f"--method={method}", f"--ranks={1 if method == 'solo' else 4}"]
    table = cli(*BENCH, *flags, "--routing=skewed", "--json", tmp_path / "report").out
    report = json.loads((tmp_path / "report").read_text())
    assert_is_report(report, halves=method != "concurrent")
    assert f"{report['results'][1]['us']['round_trip']['p50']:.1f}" in table


@pytest.mark.parametrize("options", [[], *OPTIONS], ids=lambda flags: "".join(flags[:1]))
def test_bench_as_in_a_model(cli, device, options):
    flags = ["--method=model", "--ranks=4", f"--device={device}", "--iterations=3", "--json"]
    report = json.loads(cli(*BENCH, "--tokens=8", "--repeats=1", *flags, *options).out)
    times = {name: time["p50"] for name, time in report["results"][0]["us"].items()}
    assert times["round_trip"] == pytest.approx(times["dispatch"] + times["combine"], abs=0.02)


@pytest.mark.parametrize("flags", [["--method=model", "--ranks=4"], ["--method=mirror", *EVEN]])
def test_stale_rows_fail_the_bench_of_one_rank(cli, monkeypatch, device, flags):
    send, first_rows = Dispatch.send, {}

    def stale(call, schedule):
        call.rows = first_rows.setdefault(call.kernels.comm.rank, call.rows)
        send(call, schedule)

    monkeypatch.setattr(Dispatch, "send", stale)
    result = cli(*BENCH, *flags, f"--device={device}", "--repeats=1", status=1)
    assert "timed round trip 1 is wrong" in result.err


@pytest.mark.parametrize("method", ["mirror", "wire"])
def test_bench_in_lock_step(cli, device, method):
    flags = [f"--method={method}", *EVEN, f"--device={device}", "--iterations=3", "--json"]
    report = json.loads(cli(*BENCH, "--repeats=1", *flags).out)
    assert report["world_size"] == 8 and report["method"] == method
    for result in report["results"]:
        times = {name: time["p50"] for name, time in result["us"].items()}
        assert times["round_trip"] == pytest.approx(times["dispatch"] + times["combine"], abs=0.02)
        assert "in_halves" in times


@pytest.mark.gpu
def test_bench_over_pcie(cli, tmp_path):
    table = cli(*BENCH, "--method=pcie", "--ranks=4", "--json", tmp_path / "report").out
    report = json.loads((tmp_path / "report").read_text())
    assert_is_report(report)
    few, many = (result["link"] for result in report["results"])
    assert few["combine_bytes"] < many["combine_bytes"] and "send / cudaMemcpy" in table


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [pytest.param([], id="own"), pytest.param([*MPIRUN, "-n", "4"], id="mpirun", marks=needs_mpi)],
)
def test_bench_on_processes(device, launcher):
    flags = ["--ranks=4", "--method=processes", f"--device={device}", "--json"]
    report = json.loads(succeeded(run([*launcher, *LL_EP, *BENCH, *flags])))
    assert_is_report(report)
    assert "all-to-all" in report["baseline"]


def test_wire_bytes_count_a_row_once_per_remote_rank(cli, trace):
    everywhere = trace(topk_idx=torch.tensor([0, 1, 9]).repeat(50, 1))
    flags = ["--max-tokens=8", "--tokens=8", "--ranks=4", "--method=phased", "--device=cpu"]
    (result,) = json.loads(cli("bench", everywhere, *flags, "--json").out)["results"]
    # Of 4 ranks, 3 are remote to each expert.
    assert result["wire_bytes"]["combine"] == 8 * 3 * 768 * 3 // 4
    rows, routes, entries = 8 * 2 * (384 + 12), 8 * 2 * 3 * 8, 8 * 3 * 4
    heads = 4 * 96  # of the manifests
    assert result["wire_bytes"]["dispatch"] == (rows + routes + entries + heads) * 3 // 4


@pytest.mark.parametrize("options", OPTIONS, ids=lambda flags: flags[0])
def test_options_of_the_calls(cli, device, options):
    flags = [*options, "--transport=local", "--ranks=4", f"--device={device}"]
    assert "MISMATCH" not in cli(*VERIFY, *flags).out
    assert options[0].removeprefix("--") in cli(*BENCH, *flags, "--cold").out


def test_puts_are_few_and_carry_little_else(cli, device):
    flags = ["--transport=local", "--ranks=4", f"--device={device}", "--unmapped=all", "--json"]
    result = json.loads(cli(*BENCH, *flags).out)["results"][1]
    needed = sum(result["wire_bytes"].values())
    assert 5 <= result["puts"]["messages"] <= 2 * 3  # one each way for each peer
    assert result["traffic"]["messages"] == result["puts"]["messages"] + 2 * 3
    assert needed <= result["puts"]["bytes"] <= 1.15 * needed


def test_a_round_trip_with_free_puts(cli, device):
    flags = ["--transport=local", "--ranks=4", f"--device={device}", *RELAY, "--reduce=node"]
    report = json.loads(cli(*BENCH, *flags, "--free-puts", "--json").out)
    assert (report["route"], report["ranks_per_node"]) == ("relay", 3)
    assert all(result["us"]["free_puts"]["p50"] > 0 for result in report["results"])


def test_plot(cli, tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["--transport=local", "--ranks=4", "--device=cpu", "--plot"]
    cli(*BENCH, *flags, tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert all(label in picture for label in ("ll_ep", "floor", "PyTorch", "tokens per rank"))
    assert "picture's ending" in cli(*BENCH, *flags, tmp_path / "plot.txt", status=2).err


@pytest.mark.slow
def test_the_bench_speaks_before_pytorch_is_loaded_and_before_each_size():
    code = "import sys, _ll_ep_script; sys.exit(_ll_ep_script.main())"
    script = [sys.executable, "-X", "importtime", "-c", code]
    result = run([*script, *BENCH, "--method=phased", "--ranks=4", "--device=cpu", "--json"])
    assert_is_report(json.loads(succeeded(result)))
    assert result.stderr.index("loading PyTorch") < result.stderr.index(" torch")
    assert "--tokens 8 (2 of 2)" in result.stderr


def test_a_command_takes_all_cores_unless_the_user_limits_its_threads(cli, monkeypatch):
    counts, command = [], [*VERIFY, "--ranks=4", "--transport=local", "--device=cpu"]
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cli(*command)
    assert counts == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    cli(*command)
    assert counts == [len(os.sched_getaffinity(0))]


def test_contradictory_flags(cli):
    for flags, message in [
        (["--method=solo", "--ranks=2"], "leave out --ranks 2"),
        (["--method=phased", "--transport=shm"], "runs in one process"),
        (["--tokens=9", "--max-tokens=8"], "at most 8"),
        (["--overlap", "--method=phased"], "--overlap needs"),
        (["--method=model", "--cold"], "--cold is not for --method model"),
        (["--method=pcie", "--device=cpu"], "needs an NVIDIA GPU"),
        (["--method=mirror", "--unmapped=1"], "--unmapped is not for --method mirror"),
        (["--method=mirror", "--ranks=3"], "3 ranks have 256"),
        (["--method=wire", "--ranks=4"], "--ranks 4 is not for --method wire"),
        (["--method=wire", "--combine-input"], "--combine-input is not for --method wire"),
        (["--shim", "--route=relay"], "leave out --route"),
        (["--shim", "--batch"], "pass --prequantized"),
        (["--shim", "--batch", "--quant=none", "--combine-quant=fp8"], "leave out --combine-quant"),
        (["--routing=trace"], "--trace FILE"),
        (["--hidden=40000"], "hidden=40000"),
    ]:
        assert message in cli("bench", *flags, status=2).err


def test_doctor_explains_what_cannot_run(cli, monkeypatch, device):
    output = cli("doctor").out
    assert re.search(rf"yes +{device}, local", output) and "AMD" not in output
    assert re.search(r"no +SGLang +SGLang is not installed\nno +deep_ep +there is none", output)
    monkeypatch.syspath_prepend(cli("shim").out.strip())
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = cli("doctor", status=0 if torch.cuda.is_available() else 1).out
    assert re.search(r"yes +deep_ep +ll_ep's shim", output)
    assert re.search(r"no +cpu, shm .*no-such-compiler was not found.*apt-get", output)
