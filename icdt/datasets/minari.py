"""Minari's directories and metadata. Only the environment id and plain arguments are used: an entry point is code."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from icdt import UserError
from icdt.envs import EnvConfig, parse_env_name

MINARI_FILENAME = "main_data.hdf5"
PASSIVE_WRAPPERS = {"Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"}
PASSIVE_WRAPPERS |= {"OrderEnforcing", "PassiveEnvChecker"}


def get_minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def get_dataset_name(path: Path) -> str:
    """Return the full id, as in mujoco-hopper-medium-v0: published ids differ only before their last part."""
    dataset_id = str(_read_metadata(path).get("dataset_id") or path.parents[path.parent.name == "data"].name)
    return re.sub(r"[^\w.]+", "-", dataset_id).strip("-.")


def read_env_config(path: Path, requested: EnvConfig | None = None) -> EnvConfig | None:
    """Return the environment of a Minari dataset, else `requested`. That is the user's --env, and replaces the id."""
    metadata, json_path = _read_metadata(path), path.with_name("metadata.json")
    if not (text := metadata.get("eval_env_spec") or metadata.get("env_spec")):
        return requested
    try:
        spec = json.loads(text)
        wrappers = {wrapper["name"] for wrapper in spec.get("additional_wrappers") or []} - PASSIVE_WRAPPERS
        kwargs = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
        has_external_model = re.search(r"[/\\]|^[.~]", str(kwargs.get("xml_file", "")))  # such a file can load others
        low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
        recorded = EnvConfig(
            name=str(spec["id"]),
            kwargs={key: value for key, value in kwargs.items() if not (has_external_model and key == "xml_file")},
            max_steps=int(spec.get("max_episode_steps") or 0) or None,
            old_margins=_uses_legacy_margins(metadata),
            reference=None if low is None or high is None or low == high else (float(low), float(high)),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{json_path} is not valid Minari metadata: {error!r}") from error

    if not requested:
        if wrappers:
            raise UserError(
                f"{json_path} was recorded through {', '.join(wrappers)}, which is never run; name an --env"
            )
        if has_external_model:
            raise UserError(f"{json_path} names a model file outside gymnasium, which is never loaded; name an --env")
        return recorded
    if _strip_version(requested) != _strip_version(recorded):  # the dataset's arguments belong to another environment
        return replace(requested, old_margins=recorded.old_margins)
    if requested.physics == "d4rl":  # it names the robot, and the physics stay those of the data
        return requested if parse_env_name(recorded.name.rpartition(":")[2]).physics == "d4rl" else recorded
    return replace(recorded, name=requested.name)


def _strip_version(config: EnvConfig) -> str:
    return re.sub(r"^.*:|-v\d+$", "", config.name).lower()


def _read_metadata(path: Path) -> dict[str, Any]:
    json_path = path.with_name("metadata.json")
    if path.name != MINARI_FILENAME or not json_path.is_file():
        return {}
    try:
        return dict(json.loads(json_path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{json_path} is not valid Minari metadata: {error!r}") from error


def _uses_legacy_margins(metadata: dict[str, Any]) -> bool:
    """Whether the data was recorded before MuJoCo 3.5. If `requirements` is ambiguous, Minari's own sets were."""
    versions = list(product(range(1, 9), range(20), range(10)))
    for text in metadata.get("requirements") or []:
        with suppress(InvalidRequirement):
            if (requirement := Requirement(text)).name.lower() == "mujoco":
                versions = [v for v in versions if "{}.{}.{}".format(*v) in requirement.specifier]
    outcomes = {version < (3, 5) for version in versions}
    return outcomes.pop() if len(outcomes) == 1 else str(metadata.get("dataset_id")).startswith("mujoco/")
