"""Runs lanes: starts each one's server on loopback, questions it, and ends it."""

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bundle
from client import LONG_PROMPT, PROMPTS, Answer, Client
from lanes import LANES

HERE = Path(__file__).resolve().parent
_FIRST_PORT, _PORTS = 18000, 100  # for each lane
_ENTRY_POINTS = """
[vllm.general_plugins]
servers = inside.in_vllm:register
[sglang.srt.plugins]
servers = inside.in_sglang:register
"""


@dataclass(frozen=True)
class Site:
    """What the lanes share."""

    work: Path
    gpus: int
    deadline: float

    @property
    def python_path(self) -> str:
        paths = [self.work / "packages", HERE, os.environ.get("PYTHONPATH")]
        return os.pathsep.join(str(path) for path in paths if path)


def _prepare(work: Path, names: list[str], packed: Path | None) -> None:
    """Writes the models, and installs the plug-in in `inside` beside any bundle."""
    (plugin := work / "packages/servers-0.dist-info").mkdir(parents=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: servers\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(_ENTRY_POINTS)
    (work / "logs").mkdir()
    kinds = {LANES[name].model for name in names}
    with subprocess.Popen([sys.executable, HERE / "models.py", work / "models", *kinds]) as writer:
        if packed:
            bundle.unpack(packed, work / "packages")
    if writer.returncode:
        raise subprocess.CalledProcessError(writer.returncode, writer.args)


@contextlib.contextmanager
def _server(name: str, site: Site, port: int, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    lane, ports = LANES[name], (port, port + 10, port + 40)
    one_gpu = site.gpus < lane.ranks or lane.hosts > 1
    command = lane.command(sys.executable, site.work / "models" / lane.model, ports, one_gpu)
    variables = lane.variables(ports, one_gpu) | {"PYTHONPATH": site.python_path}
    with log.open("w") as file:
        print(subprocess.list2cmdline(command), file=file, flush=True)
        server = subprocess.Popen(command, env=variables, stdout=file, stderr=file, process_group=0)
    try:
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)  # which lets the emulated network clean up
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            os.killpg(server.pid, signal.SIGKILL)


def _question(
    client: Client, name: str, answers: dict[str, list[Answer]], others: Sequence[Future[Any]]
) -> None:
    answers["batch"] = client.ask(PROMPTS)
    answers["alone"] = [client.ask([prompt])[0] for prompt in PROMPTS[:4]]  # other ranks are idle
    answers["long"] = client.ask([LONG_PROMPT, *PROMPTS[:3]])
    if not LANES[name].sleeps:
        return
    # vLLM asserts that the whole GPU's free memory has grown, so the other lanes must end first.
    wait(others, client.seconds_left() - 20)
    for level in (1, 2):
        client.post(f"/sleep?level={level}")
        client.post("/wake_up")
        if level == 2:
            client.post("/collective_rpc", method="reload_weights")
        answers[f"woken from level {level}"] = client.ask(PROMPTS[:4])


def _drive(name: str, site: Site, others: Sequence[Future[Any]]) -> dict[str, Any]:
    port, log = _FIRST_PORT + _PORTS * list(LANES).index(name), site.work / f"logs/{name}.log"
    client, start_up, result = Client(port, site.deadline), 0, {"answers": {}}
    is_alone = False
    with _server(name, site, port, log) as server:
        try:
            client.await_start(server)
            if LANES[name].is_timed:  # other lanes on the GPU would spoil the times
                is_alone = not wait(others, client.seconds_left() - 20).not_done
            start_up = log.stat().st_size
            _question(client, name, result["answers"], others)
            if LANES[name].engine == "vllm":
                result["metrics"] = client.metrics_of_ll_ep()
        except (OSError, ValueError, KeyError) as error:
            result["error"] = repr(error)
    text = log.read_bytes()
    serving = text[start_up:].decode(errors="replace")
    sightings = re.findall(r"SAW ([\w ]+);", serving)
    times = re.findall(r"TIMED ([\d.]+) ([\d.]+);", serving) if is_alone else []
    result["timed"] = [[*map(float, pair)] for pair in times]
    result["saw"] = dict(collections.Counter(sightings))
    result["announcements"] = re.findall(r"ll_ep \S+ serves .*", text.decode(errors="replace"))
    print(f"{name}: {result.get('error', 'answered')}, {client.seconds_left():.0f} s left")
    return result


def _count_gpus() -> int:
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(count))  # this process must not hold a GPU


def run(names: list[str], results: Path, seconds: float, parallel: int, packed: Path | None) -> int:
    deadline, jobs = time.monotonic() + seconds, {}
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        with ThreadPoolExecutor(parallel) as pool:
            gpus = pool.submit(_count_gpus)
            _prepare(Path(work), names, packed)
            site = Site(Path(work), gpus.result(), deadline)
            print(f"The logs are in {work}/logs until the end.")
            for name in sorted(names, key=lambda name: LANES[name].sleeps or LANES[name].is_timed):
                jobs[name] = pool.submit(_drive, name, site, list(jobs.values()))
        shutil.make_archive(str(results / "logs"), "gztar", Path(work, "logs"))
    outcomes = {name: job.result() for name, job in jobs.items()}
    (results / "results.json").write_text(json.dumps(outcomes))
    return any("error" in outcome for outcome in outcomes.values())
