"""A run on disk. `checkpoint.pt` alone is enough to evaluate it, and holds only tensors and plain values."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from data import SAMPLER_VERSION, Episodes, Normalizer, compute_target_return
from icdt import UserError, envs, files
from icdt.datasets.registry import DatasetFile, format_dataset_name
from icdt.device import DTYPES
from icdt.envs import EnvConfig
from icdt.recipes import Recipe, parse_recipe, serialize_recipe
from icdt.retrieval import get_model_class
from model import DecisionTransformer, StepBatch

FORMAT_VERSION = 3
RUNS_DIRECTORY, CHECKPOINT_FILENAME, METRICS_FILENAME = Path("runs"), "checkpoint.pt", "metrics.csv"
# The key of each field of Run: at the top level of a checkpoint, and beside the recipe in its "settings".
STATE_KEYS = {
    "dataset": "dataset",
    "hardware_info": "machine",
    "ancestors": "ancestors",
    "validation_metrics": "measures",
    "optimizer_states": "optimizers",
    "training_weights": "training_weights",
}
SETTING_KEYS = {
    "recipe_name": "recipe",
    "seed": "seed",
    "precision": "precision",
    "world_size": "processes",
    "sampler_versions": "sampler",
    "source_hashes": "source",
}


class DatasetMetadata(TypedDict):
    name: str
    sources: list[str]  # identifiers that resolve to the files again, including those of held-out tasks
    sha256: str
    files: list[dict]  # the name, sha256 and task of each training file
    best_return: float
    target: float  # the default target return
    delayed: bool


class Ancestor(TypedDict):
    run: str
    step: int
    data: DatasetMetadata


@dataclass(kw_only=True)
class Run:
    model: DecisionTransformer = field(repr=False)  # the weight average, if the recipe has one
    normalizer: Normalizer = field(repr=False)
    train_env_config: EnvConfig
    dataset: DatasetMetadata
    recipe: Recipe
    recipe_name: str = ""
    seed: int | None = None  # None for an imported model, like `precision`
    precision: str | None = None
    world_size: int = 1
    sampler_versions: list[int] = field(default_factory=list)  # several if the code changed before a resume
    source_hashes: list[str] = field(default_factory=list)  # of model.py, data.py and train.py
    hardware_info: dict[str, str | int] = field(default_factory=dict)
    ancestors: list[Ancestor] = field(default_factory=list)  # by --init, the parent first
    metrics: dict[str, list[float]] = field(default_factory=dict, repr=False)  # one value for each step
    validation_metrics: list[dict] = field(default_factory=list, repr=False)
    optimizer_states: list[dict] = field(default_factory=list, repr=False)
    training_weights: list[Tensor] = field(default_factory=list, repr=False)  # if `model` is their average
    # Not saved:
    directory: Path | None = None
    eval_env_config: EnvConfig | None = None  # another simulator to evaluate in, or one task of a family

    @property
    def name(self) -> str:
        return self.directory.name if self.directory else ""

    @property
    def step(self) -> int:
        return max(map(len, self.metrics.values()), default=0)

    @property
    def settings(self) -> dict[str, object]:
        return serialize_recipe(self.recipe) | {key: getattr(self, name) for name, key in SETTING_KEYS.items()}

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def env_config(self) -> EnvConfig:
        return self.eval_env_config or self.train_env_config

    def move_to_device(self, device: torch.device, precision: str) -> None:
        self.model.to(device).compute_dtype = DTYPES[precision]

    def record_provenance(self) -> None:
        """Record the hardware and the code that are about to train this run."""
        source_hash = files.compute_source_hash("model", "data", "train")
        self.hardware_info = {"device": self.device.type, "threads": torch.get_num_threads()}
        self.sampler_versions = list(dict.fromkeys([*self.sampler_versions, SAMPLER_VERSION]))
        self.source_hashes = list(dict.fromkeys([*self.source_hashes, source_hash]))

    def append_metrics(self, metrics: Mapping[str, Tensor]) -> None:
        step = self.step
        for name, value in metrics.items():
            values = self.metrics.setdefault(name, [])
            values += [math.nan] * (step - len(values)) + [float(value)]  # the code may have changed before a resume

    def get_recent_metrics(self) -> dict[str, float]:
        recent = {name: sum(x[-50:]) / len(x[-50:]) for name, x in self.metrics.items()}
        recent |= self.validation_metrics[-1] if self.validation_metrics else {}
        return {name: value for name, value in recent.items() if name != "step" and value is not None}

    def compute_metric_rows(self) -> list[dict]:
        """Return about 1,000 rows at most, and one for each validation, with each metric's mean since the last row."""
        validations = {row["step"]: row for row in self.validation_metrics}
        steps = sorted({*range(0, self.step, max(10, -(-self.recipe.step_count // 1000))), self.step, *validations})
        return [
            {"step": end}
            | {name: float(torch.tensor(values[start:end]).nanmean()) for name, values in self.metrics.items()}
            | validations.get(end, {})
            for start, end in pairwise(steps)
        ]


def build_dataset_metadata(episodes: Episodes, sources: list[DatasetFile]) -> DatasetMetadata:
    return {
        "name": format_dataset_name(sources, episodes.env_config),
        "sources": list(dict.fromkeys(source.identifier for source in sources)),
        "sha256": episodes.sha256,
        "files": [{"name": f.source.name, "sha256": f.sha256, "task": f.source.task_index} for f in episodes.files],
        "best_return": float(episodes.episode_returns.max()),
        "target": compute_target_return(episodes),
        "delayed": episodes.has_delayed_rewards,
    }


def check_output_directory(directory: Path, advice: str) -> None:
    if (directory / CHECKPOINT_FILENAME).exists():
        raise UserError(f"{directory} already holds a run; {advice}")
    path = directory / METRICS_FILENAME
    if path.exists() and not re.match(rb"step,loss(\n|,return,)", path.read_bytes()):
        raise UserError(f"{path} is another program's, and a run would replace it; choose another --out")


def create_random_steps(model: DecisionTransformer) -> StepBatch:
    length = min(5, model.config.context_length)
    generator, dims = torch.Generator().manual_seed(0), {"states": model.state_dim, "actions": model.action_dim}
    steps = StepBatch(*(torch.randn(2, length, dims.get(name, 1), generator=generator) for name in StepBatch._fields))
    timesteps = torch.arange(length) + torch.tensor([[0], [model.max_timestep // 2]])
    return steps._replace(timesteps=timesteps.clamp(max=model.max_timestep - 1))


def _restore_model(state: Mapping[str, Any], recipe: Recipe) -> DecisionTransformer:
    with torch.random.fork_rng([]):
        model = get_model_class(recipe)(recipe, **state["config"])
    model.load_state_dict(state["model"])
    return model.eval()


@torch.no_grad()
def _compute_reference_output(model: DecisionTransformer, steps: StepBatch) -> Tensor:
    """It reveals a later edit of model.py. An edited model may sample, or return a tuple or a distribution."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        outputs = [x if isinstance(x, Tensor) else getattr(x, "mean", None) for x in tree_leaves(model(steps))]
    return torch.cat([x.flatten() for x in outputs if isinstance(x, Tensor)])


def save_checkpoint(run: Run, directory: Path) -> None:
    steps = create_random_steps(run.model)
    state = {key: getattr(run, name) for name, key in STATE_KEYS.items()} | {
        "format": FORMAT_VERSION,
        "config": {name: getattr(run.model, name) for name in ("state_dim", "action_dim", "max_timestep")},
        "model": run.model.state_dict(),
        "settings": run.settings,
        "metrics": {name: torch.tensor(values) for name, values in run.metrics.items()},
        "scaler": run.normalizer._asdict(),
        "simulator": asdict(run.train_env_config),
    }
    output = _compute_reference_output(_restore_model(state, run.recipe), steps)  # in fp32 on the CPU
    state["probe"] = {"steps": steps._asdict(), "actions": output}
    torch.save(state, buffer := io.BytesIO())  # through memory, so that a full disk raises an OSError that says so
    rows = run.compute_metric_rows()
    validation_columns = ["return", "score", "action_error"] if run.recipe.eval_every else []
    columns = dict.fromkeys(["step", "loss", *validation_columns, *(name for row in rows for name in row)])
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()} for row in rows)
    files.write_file(directory / METRICS_FILENAME, text.getvalue().encode())
    files.write_file(directory / CHECKPOINT_FILENAME, buffer.getvalue())  # last, so that the log is never behind it


def _migrate_format_1(state: dict[str, Any]) -> None:
    state["model"] = {re.sub(r"\.(up|down)\.", r".mlp.\1.", key): value for key, value in state["model"].items()}
    state["settings"]["neighbours"] = state["config"].pop("neighbours", 0)
    dataset = state["dataset"]
    file = {"name": dataset["name"], "sha256": dataset["sha256"], "task": None}
    dataset |= {"sources": [dataset.pop("source")], "files": [file], "delayed": False}
    state |= {"probe": None, "ancestors": [], "measures": []}


def _migrate_format_2(state: dict[str, Any]) -> None:
    settings, dataset, name = state["settings"], state["dataset"], state["simulator"]["name"]
    settings |= {key: state["config"].pop(key) for key in ("context", "n_layer", "n_head", "n_embd", "dropout")}
    sampler_keys = "mixed", "early", "prompt_len", "noise", "neighbours"
    has_same_batches = not state["ancestors"] and not any(map(settings.get, sampler_keys))
    settings["sampler"] = [SAMPLER_VERSION if has_same_batches else 1]
    state["model"] = {key.replace("neighbour", "neighbor"): value for key, value in state["model"].items()}
    state["metrics"] = {"loss": state.pop("losses")}
    if settings.get("average") and state["optimizers"]:
        state["training_weights"] = state["optimizers"].pop()[0]["aside"]
    if state["probe"]:
        state["probe"]["steps"]["returns_to_go"] = state["probe"]["steps"].pop("returns")
    benchmark = envs.ROBOTS.get(name) or envs.FAMILIES.get(name)
    dataset["target"] = benchmark.target_return if benchmark else dataset["best_return"]
    if name == "halfcheetah" and dataset["best_return"] > 9000:
        dataset["target"] = 12000


def _read_state(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums, and would accept a changed weight
            if archive.testzip():
                raise UserError(f"{path} is damaged: a checksum is wrong")
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if (version := state["format"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, and this version reads up to {FORMAT_VERSION}; update icdt")
        for migrate in (_migrate_format_1, _migrate_format_2)[version - 1 :]:
            migrate(state)
        return state
    except (UserError, OSError):
        raise
    except Exception as error:  # zipfile, pickle and torch raise almost anything for a damaged file
        raise UserError(f"{path} is damaged, or is not an icdt checkpoint (`icdt convert` imports others)") from error


def load_checkpoint(directory: Path) -> Run:
    path = directory if directory.is_file() else directory / CHECKPOINT_FILENAME
    if not path.is_file():
        raise UserError(f"no run in {directory}: it has no {CHECKPOINT_FILENAME}")
    state = _read_state(path)
    try:
        settings, probe = state["settings"], state["probe"]
        values = {name: settings.pop(key) for name, key in SETTING_KEYS.items() if key in settings}
        values |= {name: state[key] for name, key in STATE_KEYS.items() if key in state}
        values["metrics"] = {name: x.tolist() for name, x in state["metrics"].items()}
        recipe = parse_recipe(settings)
        model = _restore_model(state, recipe)
        if probe:
            output = _compute_reference_output(model, StepBatch(**probe["steps"]))
            if not (difference := (output - probe["actions"].flatten()).abs().max()) < 1e-4:
                raise ValueError(f"the same weights and input now give actions that differ by {difference:.2g}")
        values |= {"normalizer": Normalizer(**state["scaler"]), "train_env_config": EnvConfig(**state["simulator"])}
        return Run(model=model, recipe=recipe, directory=path.parent.resolve(), **values)
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{path} was saved by another model than the current model.py: {cause}") from error
