"""The result of an evaluation: its statistics, its protocol, and its text table."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from data import SAMPLER_VERSION, Episodes
from icdt import UserError, envs, files, stats
from icdt.checkpoint import Run
from icdt.datasets.registry import DatasetFile
from icdt.device import DTYPES
from prompt import PromptData, PromptSource

RESULT_FORMAT_VERSION = 1
EvaluationKey = tuple[float, int | None, str]  # target, task, arm
Record = dict[str, Any]  # a result or a part of one, as documented in docs/usage.md


@dataclass
class Rollout:
    """The episodes of one policy, in the order of their reset seeds."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    state_sums: list[np.ndarray] = field(default_factory=list)  # one for each batch, like the next
    prompted_step_counts: list[int] = field(default_factory=list)
    trajectories: list[envs.Arrays] = field(default_factory=list)  # all, or only the first, for the video

    def add_episodes(self, trajectories: list[envs.Arrays], prompted_step_count: int, keep_all: bool) -> None:
        self.returns += [float(trajectory["rewards"].sum()) for trajectory in trajectories]
        self.lengths += [len(trajectory["rewards"]) for trajectory in trajectories]
        self.state_sums.append(np.sum([trajectory["observations"].sum(0) for trajectory in trajectories], axis=0))
        self.prompted_step_counts.append(prompted_step_count)
        self.trajectories = self.trajectories + trajectories if keep_all else self.trajectories or trajectories[:1]


def concatenate_rollouts(parts: Sequence[Rollout]) -> Rollout:
    return Rollout(**{name: [x for part in parts for x in vars(part)[name]] for name in vars(parts[0])})


class Result(Record):
    """What --json writes. Its string is the table."""

    rollouts: Mapping[EvaluationKey, Rollout]  # of the first run

    def get_trajectories(
        self, arm: str = "none", target: float | None = None, task: int | None = None
    ) -> list[envs.Arrays]:
        """Return one dict of arrays for each episode of the first run, with the keys of a D4RL file."""
        key = (self["target"] if target is None else target, task, arm)
        if key not in self.rollouts:
            raise UserError(f"no episodes for (target, task, arm) = {key}; available: {list(self.rollouts)}")
        if len(self.rollouts[key].trajectories) < len(self.rollouts[key].returns):
            raise UserError("the trajectories were not kept: pass trajectories=True to compare")
        return self.rollouts[key].trajectories

    def __str__(self) -> str:
        return format_table(self)


def compute_difference(values: stats.Sample, baseline: stats.Sample, is_paired: bool) -> Record:
    interval = stats.interval(np.subtract(values, baseline)) if is_paired else stats.interval(values, baseline)
    return {"mean": float(np.mean(values) - np.mean(baseline)), "interval": interval}


def format_difference(difference: Record, digits: int = 1) -> str:
    return stats.text(difference["mean"], difference["interval"], digits)


def summarize_arms(samples: Mapping[str, stats.Sample], config: envs.EnvConfig, is_paired: bool = True) -> Record:
    """Summarize each arm's independent samples: the episodes of one run, or the means of several runs."""
    return {
        arm: {
            "mean": float(np.mean(values)),
            "std": float(np.std(values)),
            "interval": stats.interval(values),
            "score": config.normalize_return(float(np.mean(values))),
            "difference": None if arm == "none" else compute_difference(values, samples["none"], is_paired),
        }
        for arm, values in samples.items()
    }


def build_result(
    inputs: PromptData,
    sources: Mapping[EvaluationKey, PromptSource],
    job_rollouts: list[Rollout],
    seeds: range,
    cache: str,
    is_paired: bool,
) -> Result:
    """`arms` is for the first target, and `more_targets` has the others. In a family, `arms` pools `tasks`."""
    run, config, rollouts = inputs.run, inputs.run.env_config, dict(zip(sources, job_rollouts, strict=True))
    targets, tasks, arms = (list(dict.fromkeys(column)) for column in zip(*rollouts, strict=True))

    def build_section(target: float, selected_tasks: list[int | None]) -> Record:
        pooled = {arm: concatenate_rollouts([rollouts[target, task, arm] for task in selected_tasks]) for arm in arms}
        rows, prompts = summarize_arms({arm: rollout.returns for arm, rollout in pooled.items()}, config, is_paired), {}
        for arm, rollout in pooled.items():
            source = sources[target, selected_tasks[0], arm]
            prompt = source(0) if callable(source) else source
            rows[arm] = {"returns": rollout.returns, "lengths": rollout.lengths} | rows[arm]
            if prompt.retriever:
                rows[arm]["prompted_share"] = sum(rollout.prompted_step_counts) / sum(rollout.lengths)
            if config.family:
                rows[arm]["speed"] = float(
                    np.sum(rollout.state_sums, axis=0)[envs.VELOCITY_INDEX] / sum(rollout.lengths)
                )
            origin = prompt.provenance if len(selected_tasks) == 1 else None
            prompts[arm] = {
                "steps": (prompt.provenance or {}).get("retrieved", len(prompt.states)),
                "live_steps": prompt.get_history_length(run.recipe.context_length),
                "origin": {k: origin[k] for k in ("data", "sha256") if k in origin}
                if origin and callable(source)
                else origin,
            }
        return {"arms": rows, "prompts": prompts}

    sections = [{"target": target} | build_section(target, tasks) for target in targets]
    for section in sections if config.family else ():
        section["tasks"] = {
            str(task): {
                "goal": config.family.goals[task],
                "data_returns": _compute_dataset_returns(inputs.select_task(task)),
            }
            | build_section(section["target"], [task])
            for task in tasks
            if config.family
        }
    result = Result(
        format=RESULT_FORMAT_VERSION,
        trained_on_expert=_has_expert_overlap(inputs),
        run=run.name,
        data={"name": run.dataset["name"], "sha256": run.dataset["sha256"], "delayed": run.dataset["delayed"]},
        ancestors=[{"run": ancestor["run"], "data": ancestor["data"]["name"]} for ancestor in run.ancestors],
        training=run.settings | run.hardware_info,
        step=run.step,
        finished=run.step >= run.recipe.step_count,
        simulator=asdict(config),
        trained_in=asdict(run.train_env_config),
        physics=config.physics,
        seeds={"first": seeds[0], "count": len(seeds)},
        paired=is_paired,
        cache=cache,
        device=run.device.type,
        precision=next(name for name, dtype in DTYPES.items() if dtype == run.model.compute_dtype),
        versions={name: version(name) for name in ("torch", "numpy", "gymnasium", "mujoco", "h5py")},
        source=files.compute_source_hash("model", "prompt", "evaluate"),
        **sections[0],
        more_targets=sections[1:],
    )
    result.rollouts = rollouts
    return result


def _compute_dataset_returns(inputs: PromptData) -> dict[str, float]:
    with suppress(UserError):  # the training data may have moved
        inputs.load_training_episodes()
    return {
        role: float(x.episode_returns.mean()) for (role, task), x in inputs.episode_cache.items() if task == inputs.task
    }


def _has_expert_overlap(inputs: PromptData) -> bool:
    """Whether the run or an ancestor was trained on a file that served as the expert data."""
    datasets = [inputs.run.dataset, *(ancestor["data"] for ancestor in inputs.run.ancestors)]
    hashes = {file["sha256"] for dataset in datasets for file in dataset["files"]}
    names = {file["name"] for dataset in datasets for file in dataset["files"] if "medium-expert" in file["name"]}
    experts = [file for (role, _), x in inputs.episode_cache.items() if role == "expert" for file in x.files]
    # D4RL's medium-expert file contains its expert file.
    return any(f.sha256 in hashes or f.source.name.replace("expert", "medium-expert") in names for f in experts)


def pool_results(results: Sequence[Record], baseline_results: Sequence[Record] = ()) -> Result:
    """Combine runs that differ in their seed. The samples of every interval are then the runs' means."""
    config = envs.EnvConfig(**results[0]["simulator"])

    def pool_sections(sections: Sequence[Record], baselines: Sequence[Record]) -> Record:
        means = {arm: [section["arms"][arm]["mean"] for section in sections] for arm in sections[0]["arms"]}
        pooled = {**sections[0], "arms": summarize_arms(means, config)}
        for arm, row in pooled["arms"].items():
            rows = [section["arms"][arm] for section in sections]
            row |= {key: [x for each in rows for x in each[key]] for key in ("returns", "lengths")}
            row |= {
                key: float(np.mean([each[key] for each in rows]))
                for key in ("speed", "prompted_share")
                if key in rows[0]
            }
            row |= {"std": float(np.std(row["returns"])), "run_means": means[arm]}
            if any(section["prompts"][arm] != sections[0]["prompts"][arm] for section in sections):
                pooled["prompts"] = pooled["prompts"] | {arm: pooled["prompts"][arm] | {"origin": None}}
        if baselines:
            pooled["baseline"] = {
                arm: compute_difference(values, [each["arms"][arm]["mean"] for each in baselines], is_paired=False)
                for arm, values in means.items()
            }
        if "tasks" in pooled:
            pooled["tasks"] = {
                task: pool_sections(*([x["tasks"][task] for x in group] for group in (sections, baselines)))
                for task in pooled["tasks"]
            }
        return pooled

    result = Result(pool_sections(results, baseline_results), runs=list(results), baseline_runs=list(baseline_results))
    result["run"] = ", ".join(each["run"] for each in results)
    result["more_targets"] = [
        pool_sections(*([x["more_targets"][index] for x in group] for group in (results, baseline_results)))
        for index in range(len(result["more_targets"]))
    ]
    result.rollouts = getattr(results[0], "rollouts", {})
    return result


def get_prompt_sources(result: Record) -> list[str]:
    sections = [x for each in result.get("runs", [result]) for x in each.get("tasks", {"": each}).values()]
    origins = [prompt["origin"] or {} for section in sections for prompt in section["prompts"].values()]
    return list(dict.fromkeys(origin["data"] for origin in origins if "data" in origin))


def format_training_summary(
    run: Run, episodes: Episodes, validation: Episodes | None, sources: list[DatasetFile]
) -> str:
    returns, task_count = episodes.episode_returns, len({file.source.task_key for file in episodes.files})
    digits = stats.count_decimals(returns.mean(), returns.std(correction=0))
    test_tasks = {source.task_index or 0 for source in sources} - {
        file.source.task_index or 0 for file in episodes.files
    }
    lines = [
        f"{episodes.name}: {f'{task_count} tasks, ' if task_count > 1 else ''}{len(returns):,} episodes, "
        f"{len(episodes):,} steps, {sum(file.dropped_row_count for file in episodes.files):,} rows dropped, "
        f"mean return {returns.mean():.{digits}f}, best {returns.max():.{digits}f}",
        episodes.has_delayed_rewards and "the rewards are delayed to each episode's last step",
        test_tasks and f"held-out tasks {', '.join(map(str, sorted(test_tasks)))} are left out of training",
        validation and f"episodes held out for the action error: {len(validation.episode_lengths):,}",
        f"{run.recipe_name} recipe, {sum(p.numel() for p in run.model.parameters()):,} parameters, "
        f"{run.device.type}, {run.precision}",
    ]
    if 0 < run.step < run.recipe.step_count and run.sampler_versions[-1] != SAMPLER_VERSION:
        lines.append("This run was started with an older sampler, so its batches change from here on.")
    return "\n".join(str(line) for line in lines if line)


def format_env_config(config: Record) -> str:
    kwargs = config["kwargs"] | ({"max_episode_steps": config["max_steps"]} if config["max_steps"] else {})
    return f"{config['name']} ({', '.join(f'{k}={x}' for k, x in kwargs.items())})" if kwargs else config["name"]


def format_table(result: Record) -> str:
    lines = _describe_runs("run", result.get("runs", [result]))
    if result.get("baseline_runs"):
        lines += _describe_runs("baseline", result["baseline_runs"])
    lines.append(
        f"{result['seeds']['count']:,} episodes{' for each task' if 'tasks' in result else ''}, "
        f"{format_env_config(result['simulator'])} with {result['physics']} physics, "
        f"{result['cache']} cache, {result['device']}, {result['precision']}"
    )
    if not result.get("paired", True):
        lines.append("The episodes are unpaired: this simulator's reset seed does not determine them.")
    arms_by_description: dict[str, list[str]] = {}
    for arm, prompt in result["prompts"].items():
        if (prompt["origin"] or {}).keys() & {"data", "search"}:
            arms_by_description.setdefault(_describe_prompt(prompt["origin"]), []).append(arm)
    lines += [f"prompt of {', '.join(arms)}: {description}" for description, arms in arms_by_description.items()]
    if not arms_by_description and get_prompt_sources(result):
        lines.append(f"prompts from {', '.join(get_prompt_sources(result))}")
    if "runs" in result:
        lines.append("The intervals are over training runs.")
    for section in (result, *result["more_targets"]):
        lines += ["", f"target {section['target']:g}", *_format_task_rows(section), *_format_arm_rows(section)]
    return "\n".join(lines)


def _describe_runs(label: str, results: Sequence[Record]) -> list[str]:
    first, training = results[0], results[0]["training"]
    recipe = f"{training['recipe']}, {first['step']:,} steps" if first["step"] else training["recipe"]
    lineage = "".join(f", after {parent['run']} on {parent['data']}" for parent in first["ancestors"])
    notes = {
        f"{label} {', '.join(x['run'] for x in results)}: trained on {first['data']['name']} ({recipe}){lineage}": True,
        f"The model was trained for {format_env_config(first['trained_in'])}.": first["simulator"]
        != first["trained_in"],
        f"This run is unfinished: {first['step']:,} of {training['steps']:,} steps.": not first["finished"],
        "Baseline: this model was trained on the expert data that prompts it.": first["trained_on_expert"],
        "The return-to-go stays at the target, since the training rewards are delayed.": first["data"]["delayed"],
        f"The baseline's target is {first['target']:g}.": label == "baseline",
    }
    return [note for note, applies in notes.items() if applies]


def _describe_prompt(origin: Record) -> str:
    text = f"drawn from {origin['data']}" if "data" in origin else "no prompt"
    if "episode" in origin:
        text = "{data}, episode {episode}, steps {first_step} to {last_step}, reward ".format(**origin)
        text += f"{origin['reward']:.{max(2, stats.count_decimals(origin['reward']))}f}"
        if origin["steps_to_fall"] is not None:
            text += f"; the episode terminates {origin['steps_to_fall']} steps later"
    if search := origin.get("search"):
        text += (
            ", rebased" if search["rebased"] else "" if search["target"] is None else f", target {search['target']:g}"
        )
        text += f" (the best of {search['candidates']} candidates in {search['episodes']} other episodes)"
    return text


def align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(9, *(len(cell) + 2 for cell in column)) for column in zip(*rows, strict=True)]
    return [(row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:]))).rstrip() for row in rows]


def _format_arm_rows(section: Record) -> list[str]:
    arms = section["arms"]
    digits = stats.count_decimals(*(row[key] for row in arms.values() for key in ("mean", "std")))
    rows = []
    for arm, row in arms.items():
        mean = stats.text(row["mean"], row["interval"] if "run_means" in row else None, digits, sign="")
        score = "-" if row["score"] is None else f"{row['score']:.1f}"
        cells = {"arm": arm, "mean": mean, "std": f"{row['std']:.{digits}f}", "score": score}
        cells["return minus none [95%]"] = format_difference(row["difference"], digits) if row["difference"] else ""
        if "baseline" in section:
            cells["minus baseline [95%]"] = format_difference(section["baseline"][arm], digits)
        cells[""] = f"{row['prompted_share']:.1%} of its steps had a prompt" if "prompted_share" in row else ""
        rows.append(list(cells.values()))
    return align_columns([list(cells), *rows])


def _format_task_rows(section: Record) -> list[str]:
    if not (tasks := section.get("tasks")):
        return []
    columns = {arm: [task["arms"][arm]["mean"] for task in tasks.values()] for arm in section["arms"]}
    for role in ("expert", "own"):
        returns = [task["data_returns"].get(role) for task in tasks.values()]
        if None not in returns and returns != columns.get("expert data"):
            columns[f"{role} data"] = returns
    rows = [
        [name, f"{tasks[name]['goal']:g}", *(f"{x[i]:.1f}" for x in columns.values())] for i, name in enumerate(tasks)
    ]
    mean_row = ["mean", "", *(f"{np.mean(column):.1f}" for column in columns.values())]
    return [*align_columns([["task", "goal", *columns], *rows, mean_row]), ""]


def write_json(result: Record, path: Path) -> None:
    files.write_file(path, json.dumps(result, default=repr).encode() + b"\n")
