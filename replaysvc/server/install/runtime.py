"""Chooses the Python and the libraries that the engine runs on.

They are this environment's own if it has dm-reverb. Otherwise they come from the engine folder,
which is built at first use.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from replaysvc.errors import ReplayError
from replaysvc.server.install import building, pythons
from replaysvc.server.install.folder import (
    ENGINE_DIR_VARIABLE,
    REVERB_LIBRARY,
    TENSORFLOW_LIBRARY,
    EngineFolder,
    NotUsable,
)


@dataclasses.dataclass(frozen=True)
class Runtime:
    python: Path
    reverb_library: Path
    tensorflow_library: Path


def print_progress(progress: str) -> None:
    print(f"replaysvc: {progress}", file=sys.stderr, flush=True)


def find_or_install(report: Callable[[str], None] = print_progress) -> Runtime:
    """The runtime, installed first if need be. `report` gets an install's lines of progress."""
    _require_supported_system()
    return _from_this_environment() or from_engine_folder(report)


def from_engine_folder(report: Callable[[str], None] = print_progress) -> Runtime:
    """The runtime in the engine folder, which is built first if it is missing or damaged."""
    _require_supported_system()
    folder = EngineFolder()
    try:
        python = folder.verify()
    except NotUsable as problem:
        try:
            python = _install_once(folder, report)
        except OSError as error:
            raise ReplayError(
                f"the engine in {folder.root} {problem}, and installing it failed: "
                f"{building.explain(error)}. Set {ENGINE_DIR_VARIABLE} to use another folder"
            ) from None
    return Runtime(python, folder.path / REVERB_LIBRARY, folder.path / TENSORFLOW_LIBRARY)


def _install_once(folder: EngineFolder, report: Callable[[str], None]) -> Path:
    with folder.locked(report) as lock:
        try:
            return folder.verify()  # another process may have installed it meanwhile
        except NotUsable as problem:
            report(f"the engine in {folder.root} {problem}: installing it (a 215 MB download)")
        building.build(folder, lock, report)
        return folder.verify()


def _from_this_environment() -> Runtime | None:
    if pythons.OWN_VERSION not in pythons.VERSIONS:
        return None
    reverb = _package("reverb", ["dm-reverb"], ("0.14.",))
    tensorflow = _package("tensorflow", ["tensorflow", "tensorflow-cpu"], ("2.14.", "2.15."))
    if not reverb or not tensorflow:
        return None
    return Runtime(
        Path(sys.executable),
        reverb.parent / REVERB_LIBRARY,
        tensorflow.parent / TENSORFLOW_LIBRARY,
    )


def _package(name: str, distributions: list[str], versions: tuple[str, ...]) -> Path | None:
    """The package's folder, if one of these versions is installed. Nothing is imported."""
    spec = importlib.util.find_spec(name)
    installed = (d for each in distributions for d in importlib.metadata.distributions(name=each))
    if spec and spec.origin and any(each.version.startswith(versions) for each in installed):
        return Path(spec.origin).absolute().parent
    return None


def _require_supported_system() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ReplayError(
            "the server needs Linux on x86-64: "
            "run it from the container image (see docker/) and connect from here"
        )
