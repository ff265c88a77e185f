"""Imports chosen modules straight from a caller's wheel, and stand-ins for all its others."""

import contextlib
import fnmatch
import importlib.abc
import importlib.util
import re
import subprocess
import sys
import tarfile
import tempfile
import types
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_UNAVAILABLE = 3  # the tool's status
_WITHOUT_WHEELS = {"deepspeed"}


def _pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"]).returncode:
        raise SystemExit(_UNAVAILABLE)


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Only finished files move from there into the folder, which runs may share."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Path(scratch)


def provide(packages: dict[str, str], folder: Path) -> None:
    """Makes small packages importable, which are given by their modules' names."""
    for name in [name for module, name in packages.items() if not find_spec(module)]:
        if not (site := folder / f"{name}-{sys.implementation.cache_tag}").exists():
            with _scratch(folder) as scratch:
                _pip("install", "--no-compile", "--target", str(scratch / name), name)
                with contextlib.suppress(OSError):  # another run was first
                    (scratch / name).rename(site)
        sys.path.append(str(site))


def fetch(package: str, version: str, folder: Path) -> Path:
    pattern = f"{package}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        with _scratch(folder) as scratch:
            download = ("download", "-d", str(scratch), f"{package}=={version}")
            if package in _WITHOUT_WHEELS:
                _pip(*download, "--no-build-isolation")
                _as_wheel(scratch, f"{package}-{version}")
            else:  # only Python files are read, and not every caller has a wheel for every Python
                _pip(*download, "--only-binary=:all:", "--python-version=3.12")
            (wheel,) = scratch.glob(pattern)
            wheel.rename(folder / wheel.name)
    return next(folder.glob(pattern))


def _as_wheel(folder: Path, name: str) -> None:
    with (
        tarfile.open(folder / f"{name}.tar.gz") as sources,
        zipfile.ZipFile(folder / f"{name}-sources.whl", "w") as wheel,
    ):
        for file in sources:
            if file.isfile() and file.name.endswith(".py"):
                wheel.writestr(file.name.partition("/")[2], sources.extractfile(file).read())


class StandIn(type):
    """Serves as a type, a decorator or a false answer while modules load, and as nothing later."""

    armed = False

    def __getattr__(cls, name: str) -> "StandIn":
        if name.startswith("__") or cls.__module__ != __name__:  # a real subclass
            raise AttributeError(name)
        return stand_in(f"{cls.__name__}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__ != __name__:
            return super().__call__(*args, **kwargs)
        if StandIn.armed:
            raise RuntimeError(f"the engine called {cls.__name__}, which is only a stand-in")
        is_decorating = args and isinstance(args[0], types.FunctionType | type)
        return args[0] if is_decorating else cls

    def __getitem__(cls, key: Any) -> "StandIn":
        return cls

    def __iter__(cls) -> Iterator[Any]:
        return iter(())

    def __bool__(cls) -> bool:
        return False


def stand_in(name: str) -> StandIn:
    return StandIn(name, (), {"__module__": __name__})


@contextlib.contextmanager
def armed() -> Iterator[None]:
    StandIn.armed = True
    yield
    StandIn.armed = False


def is_real(module: types.ModuleType, part: Any) -> bool:
    return "__file__" in vars(module) and not (
        isinstance(part, StandIn) and part.__module__ == __name__
    )


class Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The caller's module says what is loaded how:

    REAL    Patterns of the names of the modules that run unmodified.
    GIVEN   Working stand-ins, by dotted name.
    UNUSED  Other packages that those modules import. They are all stand-ins.
    """

    def __init__(self, wheel: Path, caller: types.ModuleType) -> None:
        self.wheel, self.package = zipfile.ZipFile(wheel), re.split("[-_]", wheel.name)[0]
        self.real, self.given = [f"{self.package}.{each}" for each in caller.REAL], caller.GIVEN
        self.served = {self.package, *getattr(caller, "UNUSED", ())}
        self.loaded: list[str] = []
        sys.meta_path.insert(0, self)
        sys.path.append(str(wheel))  # for its version

    def _file_of(self, name: str) -> str | None:
        files = [name.replace(".", "/") + end for end in (".py", "/__init__.py")]
        return next((file for file in files if file in self.wheel.NameToInfo), None)

    def _is_real(self, name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in self.real)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] in self.served and ".third_party." not in name:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def get_source(self, name: str) -> str:
        """Tracebacks and Triton ask for it too."""
        return self.wheel.read(self._file_of(name)).decode()

    def exec_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        if self._is_real(name) and (file := self._file_of(name)):
            self.loaded.append(name)
            module.__file__ = f"{self.wheel.filename}/{file}"
            module.__package__ = file.rpartition("/")[0].replace("/", ".")
            exec(compile(self.get_source(name), module.__file__, "exec"), vars(module))
        else:
            module.__getattr__ = lambda member: self._member(name, member)

    def _member(self, module: str, member: str) -> Any:
        name = f"{module}.{member}"
        if member.startswith("__"):
            raise AttributeError(member)
        if (given := name.partition(".")[2]) in self.given:
            return self.given[given]
        return importlib.import_module(name) if self._file_of(name) else stand_in(name)
