"""The files of a checkpoint."""

import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from torch import Tensor

from ..._errors import Error

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class Files:
    def __init__(self, checkpoint: str | os.PathLike[str]) -> None:
        self.folder = Path(checkpoint)
        if not self.folder.is_dir():
            if self.folder.exists() or not _HUB_NAME.fullmatch(str(checkpoint)):
                raise ValueError(f"checkpoint={checkpoint} is no folder; pass that of config.json")
            # Other folders in a repository, and files of other names, hold the same weights again.
            wanted = ["*.json", "model*.safetensors"]
            found = huggingface_hub.snapshot_download(str(checkpoint), allow_patterns=wanted)
            self.folder = Path(found)
        listed = self.json(_INDEX).get("weight_map", {})
        self._file_of: dict[str, Path] = {}
        for name in sorted(set(listed.values())) or [_SINGLE]:
            with self._open(self.folder / name) as file:
                self._file_of |= dict.fromkeys(file.keys(), self.folder / name)
        if lacking := next((key for key in listed if key not in self._file_of), None):
            raise _damaged(self.folder / listed[lacking], f"it lacks {lacking}")

    def keys(self) -> list[str]:
        return list(self._file_of)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise _damaged(path, error) from error

    def read(self, key: str, index: int | None = None) -> Tensor:
        """A copy, since the pages of a file that stays mapped count as this process's memory.

        A tensor without dimensions serves every index.
        """
        with self._open(self._file_of[key]) as file:
            stored = file.get_slice(key)
            is_whole = index is None or not stored.get_shape()
            return (file.get_tensor(key) if is_whole else stored[index]).clone()

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safetensors.safe_open(path, "pt")
        except FileNotFoundError as error:
            raise Error(f"{path} is missing; download the model's safetensors files") from error
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from error


def _damaged(path: Path, cause: object) -> Error:
    return Error(f"{path} is damaged ({cause}); download it again")
