"""From what users type to files: "hopper-medium" is the real D4RL v2 file, and "hopper-medium-sim" is synthetic."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from icdt import UserError, envs
from icdt.datasets import download, minari, synthetic
from icdt.envs import EnvConfig

DATASET_NAMES = [*download.D4RL_CHECKSUMS, *(f"{name}-sim" for name in synthetic.SYNTHETIC_DATASETS)]


class DatasetFile(NamedTuple):
    path: Path
    name: str  # for display
    identifier: str  # resolves to the file again: one of DATASET_NAMES, or an absolute path
    task_index: int | None = None  # in a family

    @property
    def task_key(self) -> int | Path:
        """Files with equal keys form one task. Each skill level is a task of its own."""
        return self.path if self.task_index is None or self.identifier.endswith("-levels-sim") else self.task_index


DatasetSpec = str | Path | Sequence[str | Path | DatasetFile]  # dataset names, files, Minari directories or ids


def normalize_dataset_name(text: str | Path) -> str | None:
    """Hopper_medium and hopper-medium-v2 are both hopper-medium. A Path is never a name."""
    name = str(text).lower().replace("_", "-").removesuffix("-v2").replace("vel-sim", "vel-expert-sim")
    return name if isinstance(text, str) and name in DATASET_NAMES else None


def get_expert_dataset(identifiers: Sequence[str]) -> str | None:
    """Return the expert dataset of these datasets, if they are all in DATASET_NAMES and agree."""
    experts = {re.sub(r"(-medium|-replay|-expert|-levels)+", "-expert", name) for name in identifiers}
    return experts.pop() if len(experts) == 1 and {*identifiers} <= {*DATASET_NAMES} else None


def get_sample_path(directory: Path, name: str) -> Path:
    return directory / f"{name.replace('-', '_')}-sample.hdf5"


def fetch_dataset(name: str) -> list[Path]:
    directory = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser().absolute()
    if name in download.D4RL_CHECKSUMS:
        return [download.download_dataset(name, directory)]
    return synthetic.fetch_synthetic_dataset(name.removesuffix("-sim"), directory)


def parse_task_index(path: Path, family_name: str) -> int:
    task_count, stem = len(envs.FAMILIES[family_name].goals), path.stem.lower().replace("_", "-")
    if other := next((name for name in envs.FAMILIES if name != family_name and name in stem), None):
        raise UserError(f"{path} is named as data of {other}, not of {family_name}")
    match = re.search(rf"{family_name}-(\d+)", stem) or re.fullmatch(r"\D*(\d+)\D*", stem)
    if not match or int(match[1]) >= task_count:
        example = f"{family_name.replace('-', '_')}-1-expert.pkl"
        raise UserError(f"{path}: the name must contain the task index, 0 to {task_count - 1}, as in {example}")
    return int(match[1])


def resolve_files(spec: DatasetSpec, config: EnvConfig | None = None) -> list[DatasetFile]:
    """Return each file once. In a family they are ordered by task."""
    items: list = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not items or not all(isinstance(item, str | Path | DatasetFile) for item in items):
        raise UserError(f"data must be names or paths, not {spec!r:.60}")
    found = [file for item in items for file in ([item] if isinstance(item, DatasetFile) else _resolve_item(item))]
    found = list({file.path.resolve(): file for file in found}.values())
    if config and config.family:
        found = [file._replace(task_index=parse_task_index(file.path, config.name)) for file in found]
        found.sort(key=lambda file: (file.task_index, file.path.name))
    return found


def _resolve_item(text: str | Path) -> list[DatasetFile]:
    if name := normalize_dataset_name(text):
        return [DatasetFile(path, name, name) for path in fetch_dataset(name)]
    filename = minari.MINARI_FILENAME
    for base in (Path(text).expanduser(), minari.get_minari_root() / text):
        for path in map(Path.absolute, (base, base / filename, base / "data" / filename)):
            if path.is_file():
                return [
                    DatasetFile(path, minari.get_dataset_name(path) if path.name == filename else path.stem, str(path))
                ]
        if (base / "checkpoint.pt").is_file():
            raise UserError(f"{base} is a run, not data: name the run before --expert and --data")
        if base.is_dir():
            raise UserError(f"{base} has no {filename}: give files, or a Minari dataset stored as HDF5")
    if matches := sorted(glob.glob(os.path.expanduser(text))):  # Python and Windows shells do not expand *
        return [file for match in matches if os.path.exists(match) for file in _resolve_item(Path(match))]
    raise UserError(f"{text}: no such file, and no Minari dataset of that id in {minari.get_minari_root()}")


def filter_training_files(dataset_files: list[DatasetFile], config: EnvConfig) -> list[DatasetFile]:
    test_tasks = config.family.test_tasks if config.family else ()
    if not (training_files := [file for file in dataset_files if file.task_index not in test_tasks]):
        raise UserError(f"{dataset_files[0].path} and all other files are of held-out tasks")
    return training_files


def format_dataset_name(dataset_files: Sequence[DatasetFile], config: EnvConfig) -> str:
    """Return one name for several files. It ends in -sim if any of theirs does."""
    names = list(dict.fromkeys(file.name for file in dataset_files))
    if len(names) == 1:
        return names[0]
    name = config.name if config.family else f"{names[0]}+{len(names) - 1}"
    return f"{name}-sim" if any(name.endswith("-sim") for name in names) else name


def resolve_dataset(
    env: str | None, env_args: Mapping[str, object], data: Sequence[str] | None, parent: EnvConfig | None = None
) -> tuple[EnvConfig, list[DatasetFile]]:
    """Interpret the flags --env, --env-arg and --data. `parent` is the simulator of the run given as --init."""
    config = envs.parse_env_name(env, parent) if env else None
    spec: DatasetSpec | None = normalize_dataset_name(env or "")
    if data:
        spec = [Path(text) if os.path.isfile(text) else text for text in data]
        recorded = [(file.path, minari.read_env_config(file.path, config)) for file in resolve_files(spec)]
        recorded = [(path, each) for path, each in recorded if each is not config]
        if conflict := next((path for path, each in recorded if each != recorded[0][1]), None):
            raise UserError(f"{conflict} was recorded in another simulator than {recorded[0][0]}")
        if not (config := recorded[0][1] if recorded else config or parent):
            raise UserError(f"{data[0]} does not name its simulator; add --env, such as hopper or Ant-v5")
    if not config:
        raise UserError("name the data, such as --env hopper-medium, --env hopper-medium-sim or --data FILE")
    if not spec:
        problem = f"{env} is a simulator, not a dataset" if config.max_episode_steps else f"unknown dataset {env!r}"
        raise UserError(
            f"{problem}: use {{{','.join(envs.ROBOTS)}}}-{{medium,medium-replay,expert}}, optionally with -sim, "
            "ROBOT-medium-expert or cheetah-vel-sim; for your own files, add --data FILE"
        )
    config = config.replace_kwargs(env_args)
    envs.inspect_env(config)  # refuses a wrong name or argument before any download
    return config, resolve_files(spec, config)
