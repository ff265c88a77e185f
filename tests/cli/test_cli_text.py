"""What the ll-ep command says about its user's paths, files and variables."""

import importlib.metadata
import os
import subprocess

import pytest
from helpers import SMALL, tokens
from safetensors.torch import save_file

from ll_ep._cli import build, doctor, main
from ll_ep._engines import ENGINES

CONTROLS = "\x1b[2J\x9b1m\r\x07\u202e[/bold]\ndigest 0"


def assert_is_text(printed):
    assert all(line.isprintable() for line in printed.split("\n"))
    assert r"\x1b[2J" in printed and "[/bold]" in printed and "\ndigest" not in printed


def test_control_characters_are_spelt_out(tmp_path, rng, capsys):
    save_file(tokens(SMALL, 5, rng)._asdict(), tmp_path / "trace", {"num_experts": CONTROLS})
    for command in (
        ["verify", f"--trace={tmp_path / 'trace'}"],
        ["verify", f"--trace={CONTROLS}"],
        ["bench", f"--json={CONTROLS}/report"],
        ["record", "model", f"--text={CONTROLS}", "--out=trace"],
    ):
        assert main(command) == 2
        assert_is_text(capsys.readouterr().err)
    with pytest.raises(SystemExit):
        main(["shim", CONTROLS])
    assert_is_text(capsys.readouterr().err)


@pytest.mark.parametrize("name", ["my kernels", "it's $HOME; *", f"é'\\{CONTROLS}", "\udcff1"])
def test_the_advice_of_build_can_be_pasted(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(build, "_build", lambda program, arch, folder: folder / "kernels.so")
    assert main(["build", "--arch=cpu", f"--out={tmp_path / name}"]) == 0
    lines = capsys.readouterr().out.removesuffix("\n").split("\n")
    assert all(map(str.isprintable, lines))
    script = lines[-1].removeprefix("to use them, set ") + '; printf %s "$LL_EP_CACHE"'
    assert subprocess.check_output(["bash", "-c", script]) == os.fsencode(tmp_path / name)


@pytest.mark.parametrize(
    ("package", "value", "verdict", "words"),
    [
        ("vllm", "", "no", "VLLM_PLUGINS='' lets no plug-in load"),
        ("vllm", "other, ll_ep", "no", "set VLLM_PLUGINS=other,ll_ep"),
        ("vllm", "other,ll_ep", "yes", ""),
        ("vllm", "\x1b[2J", "no", r"\x1b[2J"),
        ("sglang", "", "yes", ""),
        ("sglang", " ", "no", "lets no plug-in load"),
        ("sglang", "other, ll_ep", "yes", ""),
    ],
)
def test_doctor_reads_lists_of_plugins_as_engines_do(
    monkeypatch, capsys, package, value, verdict, words
):
    engine = ENGINES[package]
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0")
    monkeypatch.setattr(doctor, "rehearse", lambda engine: engine.require_loadable() or {})
    monkeypatch.setenv(engine.allowed_plugins, value)
    for probes in ("_CPU", "_CUDA", "_HIP"):
        monkeypatch.setattr(doctor, probes, {})
    main(["doctor"])
    lines = capsys.readouterr().out.splitlines()
    (line,) = [line for line in lines if line.startswith(f"{verdict:<5}{engine.title}")]
    assert words in line
