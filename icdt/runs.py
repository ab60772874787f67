"""Relations between runs: resuming, initializing from a parent, and loading groups of runs for evaluation."""

import glob
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icdt import UserError, envs
from icdt.checkpoint import CHECKPOINT_FILENAME, RUNS_DIRECTORY, Run, load_checkpoint
from icdt.cli import check_list
from icdt.device import select_device


def describe_differences(first: Mapping[str, object], second: Mapping[str, object]) -> str:
    keys = [key for key in {**first, **second} if first.get(key) != second.get(key)]
    return "; ".join(f"{key} was {first.get(key)!s:.100}, is {second.get(key)!s:.100}" for key in keys[:3])


def prepare_resume(run: Run, saved: Run, parent: Run | None) -> None:
    """Raise UserError unless `run`, which has the requested settings, equals `saved` or extends it to more steps."""
    before = saved.settings | {"data": saved.dataset["sha256"], "simulator": saved.train_env_config}
    after = run.settings | {"data": run.dataset["sha256"], "simulator": run.train_env_config}
    if parent:
        before["--init"], after["--init"] = saved.ancestors[0]["run"] if saved.ancestors else None, parent.name
    if run.recipe.step_count > saved.recipe.step_count:
        before["steps"], advice = after["steps"], f"continue from its weights with --init {saved.directory}"
        if not saved.optimizer_states:
            raise UserError(f"cannot extend {run.name}, which was saved without optimizer state; {advice}")
        if saved.recipe.get_learning_rate(run.step - 1) != run.recipe.get_learning_rate(run.step - 1):
            raise UserError(f"cannot extend {run.name}, whose learning rate has begun to decay; {advice}")
        run.validation_metrics = [x for x in run.validation_metrics if x["step"] % saved.recipe.eval_every == 0]
    if differences := describe_differences(before, after):
        raise UserError(f"cannot resume {run.name} with other data or settings: {differences}")
    if run.step < run.recipe.step_count:
        torch.set_num_threads(int(saved.hardware_info["threads"]))  # the order of floating-point sums depends on it


def initialize_from_parent(run: Run, parent: Run) -> None:
    """Give a new run the weights and the normalizer of `parent`."""

    def get_shapes(each: Run) -> dict[str, object]:  # only one of the two may have embed_neighbor
        shapes = {name: tuple(p.shape) for name, p in each.model.named_parameters() if "embed_neighbor" not in name}
        return {name: getattr(each.recipe, name) for name in ("n_layer", "n_head", "n_embd")} | shapes

    if differences := describe_differences(get_shapes(parent), get_shapes(run)):
        raise UserError(f"--init {parent.name} has another shape: {differences}")
    old, new = parent.normalizer, run.normalizer
    if (new.action_low < old.action_low).any() or (new.action_high > old.action_high).any():
        raise UserError(f"the action bounds of {run.env_config.name} exceed those of --init {parent.name}")
    run.model.load_state_dict(parent.model.state_dict(), strict=False)
    run.normalizer = parent.normalizer
    run.ancestors = [{"run": parent.name, "step": parent.step, "data": parent.dataset}, *parent.ancestors]


def load_run(
    run: object, device: str | None = None, precision: str | None = None, env: object = None, env_args: object = None
) -> Run:
    """Return a run on its device, with the simulator to evaluate in. The default is the latest run in runs/."""
    if not isinstance(run, Run | str | Path | None):
        raise UserError(f"run must be a directory or the result of train_model, not {run!r:.40}")
    if not isinstance(env, str | None) or not isinstance(env_args, Mapping | None):
        raise UserError(f"env must be a name and env_args a dict, not {env!r:.40} and {env_args!r:.40}")
    if run is None:
        if not (paths := list(RUNS_DIRECTORY.glob(f"*/{CHECKPOINT_FILENAME}"))):
            raise UserError("no run to evaluate in runs/: name a run directory, or train with --env hopper-medium-sim")
        run = max(paths, key=lambda path: path.stat().st_mtime)
    if not isinstance(run, Run):
        run = load_checkpoint(Path(run).expanduser())
        run.move_to_device(*select_device(device, precision))
    elif device or precision:
        run.move_to_device(*select_device(device or run.device, precision))
    if env or env_args:
        config = envs.parse_env_name(env, run.env_config) if env else run.env_config
        run = replace(run, eval_env_config=config.replace_kwargs(env_args or {}))
        check_env_compatibility(run)
    return run


def load_run_groups(runs: object, baseline: object, *options: Any) -> tuple[list[Run], list[Run]]:
    """Load each group, a run or a list of them, with the `options` of load_run, and check that they are comparable."""
    groups: tuple[list[Run], list[Run]] = [], []
    for group, spec in zip(groups, [runs] if baseline is None else [runs, baseline], strict=False):
        for item in check_list("runs", spec) if np.iterable(spec) and not isinstance(spec, str) else [spec]:
            is_pattern = isinstance(item, str) and not Path(item).exists()  # Python and Windows do not expand *
            matches: list = sorted(glob.glob(os.path.expanduser(str(item)))) if is_pattern else []
            group += [load_run(run, *options) for run in matches or [item]]
        check_env_compatibility(group[0])
        check_run_group(group)
    if groups[1] and (first := groups[0][0].env_config) != (second := groups[1][0].env_config):
        raise UserError(f"the groups have different simulators: {describe_differences(asdict(first), asdict(second))}")
    if shared := {run.directory for run in groups[0]} & {run.directory for run in groups[1]}:
        raise UserError(f"{shared.pop()} is both a run and a baseline")
    return groups


def check_env_compatibility(run: Run) -> None:
    config, model, info = run.env_config, run.model, envs.inspect_env(run.env_config)
    robots = {config.robot, run.train_env_config.robot} - {None}
    if (info.state_dim, len(info.action_low)) != (model.state_dim, model.action_dim) or len(robots) > 1:
        raise UserError(
            f"{config.name} has {info.state_dim} observation and {len(info.action_low)} action dimensions. "
            f"The model is for another robot or shape: {run.train_env_config.name}, "
            f"with {model.state_dim} and {model.action_dim}"
        )
    if info.max_episode_steps > model.max_timestep:
        raise UserError(f"max_episode_steps={info.max_episode_steps} exceeds max_timestep={model.max_timestep}")


def check_run_group(runs: list[Run]) -> None:
    """Raise UserError unless the runs are independent repetitions of one experiment."""

    def describe_experiment(run: Run) -> dict[str, object]:
        ancestors = [(ancestor["data"]["sha256"], ancestor["step"]) for ancestor in run.ancestors]
        data = {"data": run.dataset["name"], "data sha256": run.dataset["sha256"], "simulator": run.train_env_config}
        return data | run.settings | {"seed": None, "processes": None, "step": run.step, "--init": ancestors}

    for index, run in enumerate(runs):
        if differences := describe_differences(describe_experiment(runs[0]), describe_experiment(run)):
            raise UserError(f"{runs[0].name} and {run.name} differ in more than the seed: {differences}")
        for other in runs[:index]:
            is_same_seed = run.seed is not None and (other.seed, other.ancestors) == (run.seed, run.ancestors)
            if is_same_seed or other.directory == run.directory:
                raise UserError(f"{other.name} and {run.name} have the same seed, {run.seed}, so they are one sample")
