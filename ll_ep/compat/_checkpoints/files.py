"""The files of a checkpoint."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
from torch import Tensor

from ..._errors import Error

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Header(NamedTuple):
    """What is known of a tensor before it is read."""

    dtype: torch.dtype | str  # the file's own name for one that no format has
    shape: tuple[int, ...]

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def folder_of(
    checkpoint: str | os.PathLike[str], with_code: bool, subfolder: str = "", **options: Any
) -> Path:
    """Downloads a name on the Hub, with `options`."""
    folder, name = Path(checkpoint), str(checkpoint)
    if folder.is_dir():
        return folder / subfolder
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise ValueError(f"checkpoint={checkpoint} is no folder; pass that of config.json")

    def download(*patterns: str) -> Path:
        wanted = [posixpath.join(subfolder, pattern) for pattern in patterns]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, **options))

    # Many repositories hold the same weights again, in files that the index does not list.
    snapshot = download("*.json", "*.py") if with_code else download("*.json")
    options["revision"] = snapshot.name  # its commit, in case the branch moves meanwhile
    listed = _json(snapshot / subfolder / _INDEX).get("weight_map", {})
    return download(_SINGLE, *set(listed.values())) / subfolder


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._refuse_other_weights()
        listed = self.json(_INDEX).get("weight_map", {})
        names = set(listed.values())
        # Saving into a folder again can leave an old index, which transformers passes over too.
        if not names or (_SINGLE not in names and (self.folder / _SINGLE).exists()):
            listed, names = {}, {_SINGLE}
        self.headers: dict[str, Header] = {}
        self._file_of: dict[str, Path] = {}
        for name in sorted(names):
            self._add(self.folder / name)
        if lacking := next((key for key in listed if key not in self._file_of), None):
            raise _damaged(self.folder / listed[lacking], f"it lacks {lacking}")

    def _refuse_other_weights(self) -> None:
        """transformers would load them."""
        if (adapter := self.folder / "adapter_config.json").exists():
            raise ValueError(
                f"{adapter} describes an adapter, which ll_ep does not load; merge it into the "
                "weights, or move it away and add it to the loaded model"
            )
        name = self.json("config.json").get("transformers_weights")
        if name not in (None, _INDEX, _SINGLE):
            raise ValueError(
                f"{self.folder / 'config.json'} has transformers_weights={name!r}; "
                f"delete that, and name the file {_SINGLE} or {_INDEX}"
            )

    def _add(self, path: Path) -> None:
        with self._open(path) as file:
            for key in file.keys():  # noqa: SIM118
                if key in self._file_of and not _same(self.read(key), file.get_tensor(key)):
                    raise _damaged(
                        path, f"its {key} differs from that in {self._file_of[key].name}"
                    )
                stored = file.get_slice(key)
                dtype = _DTYPES.get(stored.get_dtype(), stored.get_dtype())
                self.headers[key] = Header(dtype, tuple(stored.get_shape()))
                self._file_of[key] = path

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return _json(self.folder / name)

    def read(self, key: str, index: int | None = None) -> Tensor:
        """The pages of a mapped file count as this process's memory, so none stays mapped.

        A tensor without dimensions serves every index.
        """
        if index is None or not self.headers[key].shape:
            with self._open(self._file_of[key], backend="pread") as file:
                return file.get_tensor(key)
        with self._open(self._file_of[key]) as file:
            return file.get_slice(key)[index].clone()

    def scan(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """For many small tensors, as opening a file takes longer than reading one of them."""
        place = self._file_of.__getitem__
        for path, own in itertools.groupby(sorted(keys, key=place), place):
            with self._open(path) as file:
                yield from ((key, file.get_tensor(key)) for key in own)

    @staticmethod
    def _open(path: Path, backend: str = "mmap") -> Any:
        try:
            return safetensors.safe_open(path, "pt", backend=backend)
        except FileNotFoundError as error:
            raise Error(f"{path} is missing; download the model's safetensors files") from error
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from error


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise _damaged(path, error) from error
    if not isinstance(content, dict):
        raise _damaged(path, "it holds no dictionary")
    return content


def _same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and torch.equal(*(t.flatten().view(torch.uint8) for t in (first, second)))


def _damaged(path: Path, cause: object) -> Error:
    return Error(f"{path} is damaged ({cause}); download it again")
