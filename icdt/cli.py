"""Argument parsing and validation, and exit codes: a user's mistake ends in a message, not a traceback."""

import argparse
import ast
import atexit
import gc
import io
import json
import numbers
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from icdt import IS_SOURCE_CHECKOUT, SOURCE_ROOT, UserError, files

PYTHON_COMMAND = [sys.executable, "-P"]  # -P, so that no file in the working directory shadows a module
MAX_SEED = 2**31 - 1
Number = TypeVar("Number", int, float)


class _StoreOnce(argparse.Action):
    """argparse's default action silently keeps the last value of a repeated flag."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        if parser.values.setdefault(self.dest, value) != value:
            parser.error(f"{flag} takes one value, but got {parser.values[self.dest]} and {value}")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, docstring: str | None) -> None:
        super().__init__(description=(docstring or "").partition("\n")[0])
        self.values: dict[str, object] = {}
        self.register("action", None, _StoreOnce)

    def add_list_argument(self, flag: str, nargs: str = "+", **options: Any) -> None:
        self.add_argument(flag, nargs=nargs, action="extend", **options)

    def add_env_arguments(self, meaning: str) -> None:
        self.add_argument("--env", help=f"{meaning}: hopper, cheetah-vel, a gymnasium id, or MODULE:ID")
        meaning = "KEY=VALUE, an argument of the simulator; repeatable"
        self.add_argument(
            "--env-arg", dest="env_args", action="append", type=parse_env_argument, default=[], help=meaning
        )

    def add_data_arguments(self) -> None:
        self.add_env_arguments("a dataset (hopper-medium, hopper-medium-sim), or with --data its simulator")
        self.add_list_argument("--data", metavar="FILE", help="HDF5, .npz or pickle files, or Minari datasets")

    def add_device_arguments(self) -> None:
        self.add_argument("--device", action="store", help="cpu, cuda, cuda:N or mps (default: cuda if it works)")
        self.add_argument("--precision", action="store", help="fp32 or bf16 (default: bf16 where it is native)")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def check_range(name: str, value: Any, number_type: type[Number], low: float, high: float) -> Number:
    has_type = isinstance(value, numbers.Integral if number_type is int else numbers.Real)
    if not has_type or not low <= value <= high:
        raise UserError(f"{name} must be from {low:,} to {high:,} ({number_type.__name__}), not {value!r:.40}")
    return number_type(value)


def check_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values) or not (items := list(values)):
        raise UserError(f"{name} must be a non-empty list, not {values!r:.40}")
    return items


def check_array(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return `value`, which must be finite and have one of `shapes`, as a float64 array of the first shape."""
    try:
        array = np.array(value.tolist() if hasattr(value, "detach") else value, np.float64)
    except (ValueError, TypeError) as error:
        raise UserError(f"{name} must be an array of numbers, not {value!r:.40}") from error
    if array.shape not in shapes:
        raise UserError(f"{name} must have shape {shapes[0]}, not {array.shape}")
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise UserError(f"{name} must not be NaN or infinite")
    return array.reshape(shapes[0])


def make_range_parser(number_type: type[Number], low: float, high: float) -> Callable[[str], Number]:
    def parse_number(text: str) -> Number:
        with suppress(ValueError):
            if low <= number_type(text) <= high:  # false for NaN
                return number_type(text)
        raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,} ({number_type.__name__}), not {text}")

    return parse_number


def make_output_path_parser(*suffixes: str) -> Callable[[str], Path]:
    def parse_output_path(text: str) -> Path:
        path = parse_path(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        if files.is_protected_path(path):
            raise argparse.ArgumentTypeError(f"{text} is a dataset, source code or part of a run, not a result")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if (path.exists() and not path.is_file()) or not directory.is_dir() or not os.access(directory, os.W_OK):
            raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
        return path

    return parse_output_path


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_literal(text: str) -> object:
    """Parse JSON, else a Python literal, else keep the string."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def parse_env_argument(text: str) -> tuple[str, object]:
    key, separator, value = text.partition("=")
    if not separator or not key.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text}")
    return key.strip(), parse_literal(value)


def _convert_to_plain_value(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic | Path):
        raise UserError(f"env_args must be numbers, strings, lists or dicts, not {value!r:.40}")
    return str(value) if isinstance(value, Path) else value.tolist()


def format_flags(flags: Mapping[str, Any]) -> list[str]:
    """Convert keywords to command-line arguments. A list repeats its flag, and `env_args` is a dict."""
    argv = []
    for name, value in flags.items():
        if name == "env_args" and isinstance(value, Mapping):
            value = [f"{key}={json.dumps(x, default=_convert_to_plain_value)}" for key, x in value.items()]
        flag = "--" + name.replace("env_args", "env_arg").replace("_", "-")
        items = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
        argv += [flag if x is True else f"{flag}={x}" for x in items if x is not None and x is not False]
    return argv


def get_subprocess_environment(**variables: str) -> dict[str, str]:
    """Return the environment in which PYTHON_COMMAND can import this copy of icdt."""
    paths = [str(SOURCE_ROOT if IS_SOURCE_CHECKOUT else SOURCE_ROOT.parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables


def is_interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def print_line(text: object) -> None:
    """Print, and continue if stdout is a closed pipe."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class InterruptedBySignal(KeyboardInterrupt):
    """Raised with a message and the received signals, after the command has saved its work."""


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, for a loop to handle at a safe point."""
    received: list[int] = []
    deferred = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in deferred}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_main(main: Callable[[], object]) -> None:
    atexit.register(gc.freeze)  # otherwise Python spends half a second collecting torch's modules at exit
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr, so that any file name can be printed
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch reports a failed allocation as a RuntimeError
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        sys.exit("error: out of memory; choose a smaller batch, context, model or file")
    except InterruptedBySignal as interruption:
        message, signals = interruption.args
        print(message, file=sys.stderr)
        sys.exit(128 + (signals[0] if signals else signal.SIGTERM))
    except KeyboardInterrupt:
        sys.exit(130)
