"""Keeps compiled code by its content: in memory, and in a private folder.

An entry is named by the digest of its source, compiler and options. It has a checksum, and is made
again if it is damaged. A folder that others can write to is not used.
"""

import contextlib
import hashlib
import os
import pathlib
import stat
import tempfile
import threading
from collections.abc import Callable

from jax_mta._base import reporting

MAX_FOLDER_BYTES = 1 << 28  # That is thousands of kernels.

_CHECKSUM_BYTES = 32

_in_memory: dict[str, bytes] = {}
_locks: dict[str, threading.Lock] = {}


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Threads wait for each other. Processes may both build, and then write the same entry."""
    with _locks.setdefault(key, threading.Lock()):
        if key not in _in_memory:
            folder = _private_folder()
            code = _read(folder / key) if folder else None
            if code is None:
                code = build()
                if folder:
                    _write(folder / key, code)
                    _evict(folder)
            elif folder:
                with contextlib.suppress(OSError):  # The folder may be read-only.
                    os.utime(folder / key)
            _in_memory[key] = code
        return _in_memory[key]


def _private_folder() -> pathlib.Path | None:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = os.environ.get("JAX_MTA_CACHE_DIR", os.path.join(base, "jax_mta"))
    if not name:
        return None
    try:
        os.makedirs(name, mode=0o700, exist_ok=True)
        status = os.stat(name)
    except OSError as error:
        _warn(name, error.strerror)
        return None
    # An entry is machine code, so whoever can write one can run code as this user.
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        _warn(name, "other users can write to it")
        return None
    return pathlib.Path(name)


def _warn(folder: object, cause: str | None) -> None:
    reporting.warn_once(
        f"generated kernels are not kept in {folder}: {cause}. Set JAX_MTA_CACHE_DIR to a folder "
        "of your own, or to nothing."
    )


def _checksum(path: pathlib.Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: pathlib.Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(path, code) else None


def _write(path: pathlib.Path, code: bytes) -> None:
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(partial, path)  # Atomic, so that no reader sees half an entry.
    except OSError as error:
        _warn(path.parent, error.strerror)
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)


def _evict(folder: pathlib.Path) -> None:
    """Deletes the entries that were used longest ago. An entry is named by its digest."""
    entries = []
    for path in folder.glob("[0-9a-f]" * 64):
        with contextlib.suppress(OSError):  # Another process may have deleted it.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_FOLDER_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
