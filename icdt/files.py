"""File operations that are safe against a crash, a full disk and a second process."""

import ast
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from icdt import SOURCE_ROOT, UserError

SIGNATURES = {
    "hdf5": rb"(.{512})*\x89HDF\r\n\x1a\n",  # it may follow a user block
    "pickle": rb"\x80[\x02-\x05]",
    "zip": rb"PK\x03\x04",  # also .npz and .pt
    "html": rb"(?i).*<html",
}


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically. The temporary name is fixed, so competing writers must hold `lock_file(path)`."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_file(path: Path, blocking: bool = True) -> Iterator[None]:
    """Lock `path` between processes. The operating system releases the lock when its holder exits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":  # on a file system without locks, filelock can retry for ever
        import fcntl

        with tempfile.TemporaryFile(dir=path.parent) as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                raise UserError(f"the file system of {path.parent} does not support locks: {error.strerror}") from None
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=blocking)
    except filelock.Timeout:
        raise UserError(f"another process is writing {path}") from None
    try:
        yield
    finally:
        lock.release()


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_source_hash(*module_names: str) -> str:
    """Hash the code of root modules, without their comments, docstrings, imports and formatting."""
    digest = hashlib.sha256()
    for name in module_names:
        tree = ast.parse((SOURCE_ROOT / f"{name}.py").read_bytes())
        tree.body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
        digest.update(re.sub(r'(?s)""".*?"""|[\s\'"]', "", ast.unparse(tree)).encode())
    return digest.hexdigest()[:12]


def detect_format(path: Path) -> str | None:
    """Return the key of SIGNATURES that matches the first bytes of the file."""
    with path.open("rb") as file:
        header = file.read(4096)
    return next((name for name, signature in SIGNATURES.items() if re.match(signature, header, re.DOTALL)), None)


def is_protected_path(path: Path) -> bool:
    """Whether an output at `path` would replace a dataset, source code or part of a run."""
    if path.suffix.lower() in (".pt", ".hdf5", ".h5", ".pkl", ".npz", ".py", ".xml"):
        return True
    sibling = {"metadata.json": "main_data.hdf5", "metrics.csv": "checkpoint.pt"}.get(path.name.lower())
    if sibling and path.with_name(sibling).exists():
        return True
    return path.is_file() and detect_format(path) in ("hdf5", "pickle", "zip")
