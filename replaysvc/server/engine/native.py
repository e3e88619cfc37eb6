"""Reverb's native library, loaded without TensorFlow's Python half."""

from __future__ import annotations

import ctypes
import importlib.util
import mmap
import os
import struct
import sys
from pathlib import Path
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)


def load_reverb() -> Any:
    """The bindings under `reverb`. They load in 0.1 s and 60 MB; the package takes 4 s and 500."""
    ctypes.CDLL(str(_package_folder("tensorflow") / "libtensorflow_framework.so.2"))
    spec = importlib.util.spec_from_file_location(
        "libpybind", _package_folder("reverb") / "libpybind.so"
    )
    assert spec and spec.loader
    sys.setdlopenflags(os.RTLD_NOW)  # `redirect` looks for addresses that are already resolved
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def redirect(library: Any, function: str, replacement: Any) -> None:
    """Sends the library's calls to a C library function elsewhere. Other callers are unaffected.

    A shared library calls such functions through a table of addresses, which the loader fills in
    and then makes read-only. This changes one entry of that table, in memory.
    """
    old, new = (_address_bytes(each) for each in (getattr(libc, function), replacement))
    path = os.path.realpath(library.__file__)
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, *_ = line.split()
        if permissions != "r--p" or not line.endswith(path):
            continue
        start, end = (int(bound, 16) for bound in span.split("-"))
        offset = ctypes.string_at(start, end - start).find(old)
        if offset >= 0:
            _protect(start, end, mmap.PROT_READ | mmap.PROT_WRITE)
            ctypes.memmove(start + offset, new, len(new))
            _protect(start, end, mmap.PROT_READ)
            return
    raise RuntimeError(f"{path} is not dm-reverb 0.14's library: it has no entry for {function}()")


def _address_bytes(function: Any) -> bytes:
    return struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value)


def _protect(start: int, end: int, protection: int) -> None:
    if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"no module named {name!r}")
    return Path(spec.origin).parent
