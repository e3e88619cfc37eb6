"""Loads Reverb's native library, and patches its calls to the C library.

Loading. `import reverb` takes 4 s and 500 MB, nearly all for TensorFlow's Python half. The server
needs only `libpybind.so` and the `libtensorflow_framework.so.2` that it links to, which load by
path in 0.1 s and 60 MB.

Patching. A shared library calls a function of another through its global offset table, a table of
addresses that the loader fills in and then makes read-only. `redirect` finds the function's
address among the library's read-only pages, and writes another in its place. gRPC is compiled into
`libpybind.so`, so its calls go through that table too. No file changes, and other libraries still
call the real function. `LD_PRELOAD` would do the same, but needs a compiled library of our own.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import io
import mmap
import os
import struct
import sys
from pathlib import Path
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
_callbacks: list[Any] = []  # which must live as long as the process


def load_reverb(reverb_library: str, tensorflow_library: str) -> Any:
    """The bindings that the `reverb` package wraps."""
    ctypes.CDLL(tensorflow_library)
    spec = importlib.util.spec_from_file_location("libpybind", reverb_library)
    assert spec and spec.loader
    sys.setdlopenflags(os.RTLD_NOW)  # `redirect` looks for addresses that are already resolved
    # The bindings print that NumPy is missing, and go on. Only their writers and samplers use it.
    with contextlib.redirect_stderr(io.StringIO()):
        module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def redirect(library: Any, function: str, replacement: Any) -> None:
    """Sends the library's calls to a C library function to `replacement`, a ctypes function."""
    _replace(library.__file__, getattr(libc, function), replacement)


def save_without_compressing(tensorflow_library: str) -> None:
    """Forces level 0 on TensorFlow's zlib, through which Reverb writes its checkpoints."""
    numbers = (ctypes.c_int,) * 5
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *numbers, ctypes.c_char_p, ctypes.c_int)
    library = ctypes.CDLL(tensorflow_library)
    start = kind(("deflateInit2_", library))
    _callbacks.append(kind(lambda stream, level, *rest: start(stream, 0, *rest)))
    _replace(tensorflow_library, library.deflateInit2_, _callbacks[-1])


def _replace(library: str, function: Any, replacement: Any) -> None:
    old, new = _address_bytes(function), _address_bytes(replacement)
    path = os.path.realpath(library)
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
    raise RuntimeError(f"{path} is not the expected build: it has no entry for {function.__name__}")


def _address_bytes(function: Any) -> bytes:
    return struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value)


def _protect(start: int, end: int, protection: int) -> None:
    if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")
