"""Reading pickles of arrays, lists and dicts without running code.

A pickle names the functions that rebuild it. Here the few names that numpy and `collections` use map to substitutes
that take only bytes, a shape and a numeric dtype, and any other name is refused. Nothing is imported.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from icdt import UserError


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = state[1]


class _Array:
    """An array that a pickle first creates empty, and then fills."""

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran, content = state
        self.array = _build_array(content, dtype, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.array


def _build_array(content: bytes, dtype: _Dtype, shape: tuple = (), order: Any = "C", axes: Any = None) -> np.ndarray:
    if not re.fullmatch(r"[<>|=][fiub]\d+", code := dtype.byte_order + dtype.code):
        return np.array(None)  # not numeric, which is an error only if training needs this key
    if order == "K":  # a transposed array
        return np.frombuffer(content, code).reshape(shape).transpose(axes)
    return np.frombuffer(content, code).reshape(shape, order=order)


SUBSTITUTES: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy._frombuffer": _build_array,
    "numpy.scalar": lambda dtype, content: _build_array(content, dtype),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # protocol 2 stores bytes like this
    "__builtin__.bytes": lambda: b"",
    **dict.fromkeys(["numpy.ndarray", "numpy._reconstruct"], lambda *_: _Array()),
    **dict.fromkeys(["collections.OrderedDict", "collections.defaultdict", "builtins.dict"], lambda *_: {}),
    **dict.fromkeys(["builtins.list", "__builtin__.list"], lambda: []),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if substitute := SUBSTITUTES.get(f"{module.partition('.')[0]}.{name}"):
            return lambda *args: substitute(*args)  # wrapped, since a pickle can set attributes on the object it gets
        raise UserError(f"it contains a {module}.{name}, and only arrays, lists and dicts are loaded")


def read_pickled_objects(path: Path) -> list[object]:
    """Return one object for each `pickle.dump` call that wrote to the file."""
    objects = []
    try:
        with path.open("rb") as file:
            while file.peek(1):
                objects.append(_Unpickler(file).load())
    except UserError as error:
        raise UserError(f"{path} is not supported: {error}") from None
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} is damaged or truncated: {error!r:.200}") from error
    return objects
