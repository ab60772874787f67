"""Reading HDF5, .npz and pickle files, flat or with one group for each episode, into one table of steps."""

import errno
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from icdt import UserError, envs, files
from icdt.datasets.pickles import read_pickled_objects

MAX_ROW_COUNT, MAX_ELEMENT_COUNT = 100_000_000, 2_000_000_000  # the second is 8 GB in float32
KEY_ALIASES = {  # in order of preference; `dones` can mark ends of both kinds
    "observations": ("observations",),
    "actions": ("actions",),
    "rewards": ("rewards",),
    "terminals": ("terminals", "terminations", "dones"),
    "timeouts": ("timeouts", "truncations", "episode_terminals", "dones"),
}
DONE_COLUMNS = ("terminals", "timeouts")


class StepTable(NamedTuple):
    observations: np.ndarray  # (N, state_dim) float32
    actions: np.ndarray  # (N, action_dim) float32
    rewards: np.ndarray  # (N,) float32
    terminals: np.ndarray  # (N,) bool
    timeouts: np.ndarray  # (N,) bool

    @property
    def episode_ends(self) -> np.ndarray:
        """The row after each episode's last."""
        return np.flatnonzero(self.terminals | self.timeouts) + 1


def concatenate_tables(tables: list[StepTable]) -> StepTable:
    return tables[0] if len(tables) == 1 else StepTable(*map(np.concatenate, zip(*tables, strict=True)))


def read_step_table(path: Path, max_episode_steps: int, is_verified: bool = False) -> tuple[StepTable, int]:
    """Return the complete episodes, and the number of rows that were dropped after the last one."""
    tables, dropped_row_count = [], 0
    with _open_groups(path) as (groups, layout):
        declared_shapes = (
            _get_shape(group[key]) for group in groups.values() for key in _find_keys(path, group).values()
        )
        element_count = row_count = 0
        for shape in declared_shapes:  # checked before any array is allocated
            element_count, row_count = element_count + math.prod(shape), max(row_count, *shape[:1], 0)
            if row_count > MAX_ROW_COUNT or element_count > MAX_ELEMENT_COUNT:
                raise UserError(f"{path} exceeds the limit of {MAX_ROW_COUNT:,} rows or {MAX_ELEMENT_COUNT:,} numbers")
        for name, group in groups.items():
            location = f"{path}, {name}" if len(groups) > 1 else str(path)
            table = _read_columns(location, group, extra_row_count=1 if layout == "minari" else 0)
            if layout == "minari":  # a group is one episode, whatever its flags say
                table.terminals[:-1] = table.timeouts[:-1] = False
            elif "next_observations" in group and not is_verified:
                _mark_discontinuities(location, table, group)
            is_one_episode = layout != "flat" and not (table.terminals | table.timeouts)[:-1].any()
            table.timeouts[-1:] |= is_one_episode
            ends = np.append(0, table.episode_ends)
            lengths = np.diff(ends, append=len(table.rewards))  # of the episodes, and then of the unflagged tail
            limit = envs.MAX_EPISODE_STEPS if is_one_episode and layout != "dicts" else max_episode_steps
            if lengths.max() > limit:
                raise UserError(
                    f"{location}: no episode ends in the {lengths.max():,} steps from row {ends[lengths.argmax()]:,}, "
                    f"but the episode limit is {limit:,}; check the row order, and that 'timeouts' marks truncations"
                )
            tables.append(StepTable(*(column[: ends[-1]] for column in table)))
            dropped_row_count += int(lengths[-1])
    tables = [table for table in tables if len(table.rewards)]
    if not tables:
        raise UserError(f"{path} has no complete episode: no row has a terminal or a timeout")
    if len({(table.observations.shape[1], table.actions.shape[1]) for table in tables}) > 1:
        raise UserError(f"{path}: the episodes differ in their observation or action dimension")
    return concatenate_tables(tables), dropped_row_count


@contextmanager
def _open_groups(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the file's groups of arrays by name, and its layout."""
    file_format = files.detect_format(path)
    try:
        if file_format == "pickle":
            objects = read_pickled_objects(path)
            groups = [group for item in objects for group in (item if isinstance(item, list | tuple) else [item])]
            layout = "dicts" if isinstance(objects[0], dict) else "episodes"
            yield {f"episode {index}": group for index, group in enumerate(groups)}, layout
        elif file_format == "zip":
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > 4 * MAX_ELEMENT_COUNT:
                    raise UserError(f"{path} exceeds the limit of {4 * MAX_ELEMENT_COUNT:,} bytes when decompressed")
            with np.load(path, allow_pickle=False) as file:
                keys = [*_find_keys(path, file).values(), "next_observations"]
                yield {"": {key: file[key] for key in keys if key in file}}, "flat"
        elif file_format == "hdf5":
            with h5py.File(path) as file:
                keys = sorted((key for key in file if re.fullmatch(r"episode_\d+", key)), key=lambda key: int(key[8:]))
                is_minari = keys and "observations" not in file
                yield ({key: file[key] for key in keys}, "minari") if is_minari else ({"": file}, "flat")
        else:
            description = "an HTML page, not" if file_format == "html" else "not"
            raise UserError(f"{path} is {description} an HDF5 file, an .npz file or a pickle")
    except ValueError as error:  # ragged lists, or object arrays
        raise UserError(f"{path} has an array that is not rectangular and numeric: {error!s:.150}") from error
    except (OSError, KeyError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None) == errno.EAGAIN or re.search("already open", str(error)):
            raise UserError(f"another process has {path} open for writing; close it there first") from error
        problem = "cannot be locked" if "unable to lock" in str(error) else "is damaged or truncated"
        raise UserError(f"{path} {problem}: {error}") from error


def _find_keys(location: str | Path, group: Any) -> dict[str, str]:
    """Return the key of each column. No other key is read: D4RL's files also hold scalars and strings."""
    available = list(group) if isinstance(group, Mapping) else []
    keys = {column: key for column, aliases in KEY_ALIASES.items() for key in aliases[::-1] if key in available}
    if missing := [column for column in KEY_ALIASES if column not in keys and column not in DONE_COLUMNS]:
        found = ", ".join(map(str, available[:12])) or f"a {type(group).__name__} without keys"
        raise UserError(f"{location} has no key {missing[0]!r}: found {found:.300}; expected {', '.join(KEY_ALIASES)}")
    return keys


def _get_shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):  # np.shape would copy, and a small pickle can nest references to one list
        return (len(value), *_get_shape(value[0])) if value else (0,)
    return () if isinstance(value, Mapping) else np.shape(value) or ()


def _read_array(location: str, group: Any, key: str) -> np.ndarray:
    try:
        array = np.array(None) if isinstance(group[key], Mapping) else np.asarray(group[key])
    except OSError:
        properties = group[key].id.get_create_plist()
        for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                advice = "set HDF5_PLUGIN_PATH, or save it with gzip"
                raise UserError(f"{location} needs the compression plug-in of HDF5 filter {code}; {advice}") from None
        raise
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
        raise UserError(f"{location}: {key!r} is not a flat array of numbers with one row per step")
    return array if array.ndim == 2 else array[:, None]


def _read_columns(location: str, group: Any, extra_row_count: int) -> StepTable:
    keys = _find_keys(location, group)
    arrays = {column: _read_array(location, group, key) for column, key in keys.items()}
    row_count = len(arrays["actions"])
    columns = {column: np.zeros(row_count, bool) for column in DONE_COLUMNS}
    for column, array in arrays.items():
        expected_row_count = row_count + extra_row_count if column == "observations" else row_count
        if len(array) != expected_row_count:
            raise UserError(f"{location}: {keys[column]!r} has {len(array):,} rows, expected {expected_row_count:,}")
        is_vector, is_flag = column in ("observations", "actions"), column in DONE_COLUMNS
        if not is_vector and array.shape[1] != 1:
            raise UserError(f"{location}: {keys[column]!r} has shape {array.shape}, not one number per step")
        with np.errstate(over="ignore"):  # a value beyond float32 is refused as infinite
            values = array[:row_count].astype(np.float32, copy=not array.flags.writeable)
        is_valid = (values == 0) | (values == 1) if is_flag else np.isfinite(values)
        if not is_valid.all():
            problem = "neither 0 nor 1" if is_flag else "NaN or infinite"
            raise UserError(f"{location}: {keys[column]!r} is {problem} in row {is_valid.all(1).argmin()}")
        columns[column] = values if is_vector else values[:, 0] > 0 if is_flag else values[:, 0]
    return StepTable(**columns)


def _mark_discontinuities(location: str, table: StepTable, group: Any) -> None:
    """Set `timeouts` wherever `next_observations` is not the next row's observation."""
    if _get_shape(group["next_observations"]) != _get_shape(group["observations"]):
        return
    next_observations, is_break = _read_array(location, group, "next_observations"), np.zeros_like(table.timeouts)
    for start in range(0, len(is_break) - 1, 2**16):
        rows = slice(start, start + 2**16)
        is_break[:-1][rows] = ~np.isclose(next_observations[:-1][rows], table.observations[1:][rows], 1e-2, 1e-4).all(1)
    is_flagged = table.terminals | table.timeouts
    if is_break[~is_flagged].sum() > max(1, (~is_flagged).sum() / 2):
        raise UserError(f"{location}: 'next_observations' contradicts most rows, so they are not in time order")
    if (is_break & ~is_flagged).any() and not (table.timeouts & ~table.terminals).any():
        is_break[-1] = True  # this file flags no truncation, so it does not flag its last one either
    table.timeouts[is_break] = True
