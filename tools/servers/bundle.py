"""An engine in 50 MB, for an H100 host that has no network and an older PyTorch.

The host needs Python 3.12, PyTorch 2.11 for CUDA 13, transformers 5.17 and nvcc. The pins name what
else the engines import there. Packing needs PyPI and binutils.
"""

import fnmatch
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SM = 90
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]
_KERNELS = ["vllm/_C_stable_*.so", "vllm/_moe_C_stable_*.so", "sgl_kernel/sm90/*.so"]
_STRIPPED = [*_KERNELS, "vllm/third_party/deep_gemm/*.so", "sglang/**/*.so"]
_UNUSED = """
    *.md *.pyi *.dist-info/RECORD *.data/* mistral_common/data/* pycountry/locales/*
    tvm_ffi/3rdparty/* tvm_ffi/src/* vllm/vllm-rs vllm/_deepselect_C* vllm/_flash*.so
    vllm/vllm_flash_attn/*.so vllm/vllm_flash_attn/cute/* vllm/models/*/amd/*
    vllm/third_party/fmha_sm100/* vllm/third_party/tml_fa4/*
    sgl_kernel/flash*.so sgl_kernel/sm100/* sglang/multimodal_gen/* sglang/srt/rust_extensions/*.so
""".split()  # noqa: SIM905
# vLLM imports these two, but needs them only for FlashAttention and for structured output.
_STAND_INS = {
    "vllm/vllm_flash_attn/_vllm_fa2_C.py": "",
    "llguidance.py": "def __getattr__(name):\n"
    "    if name.startswith('__'):\n"
    "        raise AttributeError(name)\n"
    "    return type(name, (), {})\n",
}
_PIP = [sys.executable, "-m", "pip", "-q"]


def _download(engine: str, folder: Path) -> list[Path]:
    def wheel(pin: str) -> Path | None:
        name, version = pin.replace("-", "_").split("==")
        return next(folder.glob(f"{name}-{version}-*.whl"), None)

    text = "".join((HERE / f"pins/{name}.txt").read_text() for name in ("both", engine))
    pins = re.findall(r"^[\w-]+==\S+", text, re.MULTILINE)
    if missing := [pin for pin in pins if not wheel(pin)]:
        target = ["--python-version=3.12", *(f"--platform={name}" for name in _PLATFORMS)]
        options = ["--no-deps", "--only-binary=:all:", *target, "-d", folder]
        subprocess.run([*_PIP, "download", *options, *missing], check=True)
    return [wheel(pin) for pin in pins]


def _slim(library: Path) -> None:
    """Zeroes the GPU code that an H100 never loads. No offset moves, and zeros compress well."""
    magic, ptx, cubin, small = 0xBA55ED50, 1, 2, 120_000
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    found = re.search(r"\.nv_fatbin\s+PROGBITS\s+\w+ (\w+) (\w+)", sections)
    at, length = (int(number, 16) for number in found.groups())
    data, end = bytearray(library.read_bytes()), at + length
    while at < end:
        mark, _, header, size = struct.unpack_from("<IHHQ", data, at)
        if mark != magic:
            at += 8
            continue
        start = cursor = at + header
        images, native, portable = [], [], []
        while cursor < start + size:
            kind, _, head, payload, arch = struct.unpack_from("<HHIQ12xI", data, cursor)
            images.append(image := data[cursor : cursor + head + payload])
            if (kind, arch) == (cubin, SM):
                native.append(image)
            elif kind == ptx and arch <= SM and len(image) < small:
                portable.append(image)
            cursor += len(image)
        kept = b"".join(native or portable or [min(images, key=len)])  # never empty
        data[start : start + size] = kept.ljust(size, b"\0")
        struct.pack_into("<Q", data, at + 8, len(kept))
        at = start + size
    library.write_bytes(data)


def _matches(site: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in site.glob(pattern)]


def _assemble(wheels: list[Path], site: Path) -> None:
    unused = re.compile("|".join(map(fnmatch.translate, _UNUSED)))
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site, [n for n in archive.namelist() if not unused.match(n)])
    subprocess.run(["strip", *_matches(site, _STRIPPED)], check=True)
    for library in _matches(site, _KERNELS):
        _slim(library)
    for name, text in _STAND_INS.items():
        if (site / name).parent.exists():
            (site / name).write_text(text)


def _compress(engine: str, site: Path, bundle: Path) -> None:
    """In parts that unpack side by side."""
    kernels, parts = _matches(site, _KERNELS), {"kernels": [], engine: [], "others": []}
    for path in sorted(path for path in site.rglob("*") if path.is_file()):
        own = engine if path.is_relative_to(site / engine) else "others"
        parts["kernels" if path in kernels else own].append(path)

    def write(part: str) -> None:
        with tarfile.open(bundle / f"{part}.tar.xz", "w:xz") as archive:
            for path in parts[part]:
                archive.add(path, path.relative_to(site))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, parts))


def pack(engine: str, bundle: Path, wheels: Path) -> None:
    """A bundle that exists only gets this checkout's ll_ep anew."""
    if not (bundle / f"{engine}.tar.xz").exists():
        bundle.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as site:
            _assemble(_download(engine, wheels), Path(site))
            _compress(engine, Path(site), bundle)
    subprocess.run([*_PIP, "wheel", "--no-deps", "-w", bundle, HERE.parent.parent], check=True)
    print(f"{bundle}: {sum(path.stat().st_size for path in bundle.iterdir()) / 1e6:.1f} MB")


def unpack(bundle: Path, site: Path) -> None:
    def extract(part: Path) -> None:
        subprocess.run(["tar", "--no-same-owner", "-xf", part, "-C", site], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(extract, bundle.glob("*.tar.xz")))
    shutil.unpack_archive(next(bundle.glob("ll_ep-*.whl")), site, "zip")
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", site], capture_output=True)
