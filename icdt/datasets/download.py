"""Downloading the twelve D4RL v2 locomotion files (Fu et al. 2020, CC BY 4.0)."""

import os
import shlex
import time
import urllib.request
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError

from tqdm import tqdm

from icdt import UserError, files

HUGGING_FACE_PATH = "datasets/imone/D4RL/resolve/9ed58d8a76c12f4c1cb5db51fa71389e703d2ec5"
BERKELEY_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
TIMEOUT_SECONDS = 10
MAX_RETRIES = 5  # consecutive attempts without a new byte
MAX_RETRY_DELAY_SECONDS = 300  # a host that asks for more is skipped

# Bytes and SHA-256, as listed by tensorflow/datasets.
D4RL_CHECKSUMS = {
    "hopper-medium": (152_756_557, "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0"),
    "hopper-medium-replay": (75_854_457, "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b"),
    "hopper-medium-expert": (304_537_315, "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26"),
    "hopper-expert": (152_427_435, "01aa219a5f8eea5e639eccdc636ec2bf40e317159a95cf4bf6e985f16909941b"),
    "halfcheetah-medium": (237_727_262, "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0"),
    "halfcheetah-medium-replay": (59_448_533, "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683"),
    "halfcheetah-medium-expert": (474_567_252, "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06"),
    "halfcheetah-expert": (237_464_597, "d9fe53bb994eb1e20a99b4fa3412cd76a1bb7966a7ff55e0fcbdd6081bd2965f"),
    "walker2d-medium": (232_254_996, "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda"),
    "walker2d-medium-replay": (86_323_963, "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db"),
    "walker2d-medium-expert": (462_197_079, "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04"),
    "walker2d-expert": (230_567_195, "2985dc3d436a8baa10e8f43f946fe1d7c6337a4e4fbc65def70618093b18c59a"),
}


def get_mirror_urls() -> list[str]:
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    default_urls = [f"{endpoint.rstrip('/')}/{HUGGING_FACE_PATH}", BERKELEY_URL]
    return os.environ.get("D4RL_MIRROR", "").replace(",", " ").split() or default_urls


def download_dataset(name: str, directory: Path) -> Path:
    """Return the file of the dataset `name`. A download gets that path only after its hash is verified."""
    path = directory / f"{name.replace('-', '_')}-v2.hdf5"
    if path.exists():  # checked before locking, so that a read-only directory works
        return path
    failures, urls = [], [f"{url.rstrip('/')}/{path.name}" for url in get_mirror_urls()]
    with files.lock_file(path):
        for url in urls:
            try:
                if not path.exists():  # another process may have held the lock
                    _download_file(url, path, *D4RL_CHECKSUMS[name])
                return path
            except (OSError, HTTPException, ValueError) as error:
                failures.append(f"{url}: {error}")
    raise UserError(
        f"could not download {path.name} ({'; '.join(failures)}). Put it in {shlex.quote(str(directory))}, or set "
        "HF_ENDPOINT or D4RL_MIRROR. Simulated data needs no network:\n"
        f"python train.py --env {name.replace('medium-expert', 'medium')}-sim"
    )


def _download_file(url: str, path: Path, size: int, sha256: str) -> None:
    """Received bytes stay in a hidden file, from which a later attempt, host or command resumes."""
    partial_path, failure_count = path.with_name(f".partial-{path.name}"), 0
    partial_path.touch()
    initial_size = max_size = partial_path.stat().st_size
    while partial_path.stat().st_size < size:
        try:
            _append_response(url, partial_path, size)
        except (OSError, HTTPException) as error:
            failure_count = 0 if partial_path.stat().st_size > max_size else failure_count + 1
            max_size = max(max_size, partial_path.stat().st_size)
            delay = TIMEOUT_SECONDS / 40 * 2**failure_count
            if isinstance(error, HTTPError):
                if error.code == 416 and partial_path.stat().st_size:  # the host rejects the range, so restart
                    partial_path.write_bytes(b"")
                elif error.code not in (408, 429) and error.code < 500:
                    raise
                delay = max(delay, _parse_retry_after(error.headers.get("Retry-After", "")))
            elif isinstance(error, URLError | TimeoutError) and max_size == initial_size:  # it never sent a byte
                raise
            if failure_count > MAX_RETRIES or delay > MAX_RETRY_DELAY_SECONDS:
                raise
            time.sleep(delay)
    if files.compute_sha256(partial_path) == sha256:
        partial_path.replace(path)
        return
    partial_path.unlink()
    if not initial_size:
        raise ValueError("sent a file with the wrong SHA-256")
    _download_file(url, path, size, sha256)  # the wrong bytes may have come from another host


def _parse_retry_after(header: str) -> float:
    date = parsedate_tz(header)
    return int(header) if header.strip().isdecimal() else mktime_tz(date) - time.time() if date else 0


def _append_response(url: str, partial_path: Path, size: int) -> None:
    offset = partial_path.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        is_partial = response.status == 206  # otherwise the body is the whole file, and replaces the received bytes
        header = b"" if is_partial else response.read(4)
        if not is_partial and header != b"\x89HDF":
            raise ValueError("sent something other than an HDF5 file, such as an HTML page")
        with partial_path.open("ab" if is_partial else "wb") as file:
            file.write(header)
            with tqdm(total=size, initial=file.tell(), desc="download", unit="B", unit_scale=True, leave=False) as bar:
                while file.tell() <= size and (chunk := response.read1(2**18)):
                    bar.update(file.write(chunk))
            if file.tell() < size:
                raise OSError(f"sent fewer than {size:,} bytes")
