"""From expert episodes to the steps that are prepended to the model's context.

The paper selects "the highest rewarding 20-timestep trajectory segment" and evaluates "with the segment prefixed".
It leaves open whether the segment stays in the context, and which timesteps and returns-to-go it carries.
Each reading is an arm, and so is each control. An arm is a short function below, listed in ARMS.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

import data
from data import Episodes
from icdt import UserError, retrieval
from icdt.checkpoint import Run
from icdt.cli import check_array, check_range
from icdt.datasets import registry
from icdt.datasets.registry import DatasetSpec
from model import StepBatch

DEFAULT_PROMPT_LENGTH = 20
CANDIDATE_COUNT = 23  # in a search, besides the empty prompt


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """Arrays with one row per step, in the simulator's units."""

    states: Any = ()
    actions: Any = ()
    rewards: Any = None  # default: zeros. They are used only for the default `returns_to_go`
    returns_to_go: Any = None  # default: they count down to the target, as if the steps preceded the episode
    timesteps: Any = None  # default: from 0. The episode's own timesteps start at 0 in any case
    pinned: bool = True  # if False, the steps are the initial history, and slide out of the context
    live: int | None = None  # the number of the episode's own steps in the context; default: all that fit
    target_return: float | None = None  # overrides the evaluation's target
    provenance: dict | None = None  # recorded in the result
    retriever: retrieval.Retriever | None = None

    def get_history_length(self, context_length: int) -> int:
        capacity = context_length - len(self.states) if self.pinned else context_length
        if capacity < 1:
            raise UserError(f"prompt_len={len(self.states)} must be less than context={context_length}")
        return capacity if self.live is None else check_range("live", self.live, int, 1, capacity)

    def to_step_batch(self, run: Run, target_return: float) -> StepBatch:
        """Return a batch of one, normalized like the training data."""
        T, model = len(self.states) if hasattr(self.states, "__len__") else 1, run.model

        def get_column(name: str, dim: int, default: object = None) -> torch.Tensor:
            value = default if getattr(self, name) is None else getattr(self, name)
            shapes = [(T, dim), (T,)] if dim == 1 or T == 0 else [(T, dim)]
            return torch.from_numpy(check_array(f"the prompt's {name}", value, *shapes))[None]

        rewards, timesteps = get_column("rewards", 1, np.zeros(T))[..., 0], get_column("timesteps", 1, range(T))[..., 0]
        if self.provenance:  # a file's episodes may be longer than the timestep embedding
            timesteps = timesteps.clamp(max=model.max_timestep - 1)
        if ((timesteps < 0) | (timesteps % 1 > 0) | (timesteps >= model.max_timestep)).any():
            raise UserError(f"the prompt's timesteps must be integers from 0 to {model.max_timestep - 1}")
        future_rewards = torch.zeros(T) if run.dataset["delayed"] else rewards[0].flip(0).cumsum(0).flip(0)
        returns_to_go = get_column("returns_to_go", 1, target_return + future_rewards.double())[..., 0]
        states, actions = get_column("states", model.state_dim), get_column("actions", model.action_dim)
        return run.normalizer.normalize_steps(returns_to_go, states, actions, timesteps)


class Search(NamedTuple):
    """Prompts among which evaluate.search_prompt selects one by rollouts. The first is the empty prompt."""

    candidates: list[Prompt]


PromptSource = Prompt | Callable[[int], Prompt]  # constant, or a function of each episode's reset seed


@dataclass(kw_only=True)
class PromptData:
    """The inputs of an arm. Each dataset is loaded once, and only if an arm needs it."""

    run: Run  # in a family, set to one task
    prompt_length: int = DEFAULT_PROMPT_LENGTH
    expert: DatasetSpec | Episodes | None = None  # default: the expert dataset that matches the training data
    training_data: DatasetSpec | None = None  # default: where it was during training
    segment: str | tuple[int, int] | None = None  # EPISODE:STEP, in place of the best segment
    seed: int = 0
    episode_cache: dict[tuple[str, int | None], Episodes] = field(default_factory=dict)  # shared by all tasks

    @property
    def task(self) -> int | None:
        return self.run.env_config.kwargs.get("task") if self.run.env_config.family else None

    def select_task(self, task: int | None) -> "PromptData":
        return replace(self, run=replace(self.run, eval_env_config=self.run.env_config.select_task(task)))

    def load_expert_episodes(self) -> Episodes:
        spec = registry.get_expert_dataset(self.run.dataset["sources"]) if self.expert is None else self.expert
        if spec is None:
            raise UserError(f"this run was trained on {self.run.dataset['name']}, so it needs --expert FILE")
        return self._load_episodes("expert", spec)

    def load_training_episodes(self) -> Episodes:
        try:
            episodes = self._load_episodes("own", self.training_data or self.run.dataset["sources"])
        except UserError as error:
            raise UserError(f"{error}; --data FILE tells the arm own where the training data is") from error
        hashes = {file["sha256"] for file in self.run.dataset["files"] if file["task"] == self.task}
        if hashes and hashes != {file.sha256 for file in episodes.files}:  # a held-out task has none
            raise UserError(f"{episodes.name} is not the data that this run was trained on; pass that as --data FILE")
        return episodes

    def _load_episodes(self, role: str, spec: Any) -> Episodes:
        run, task = self.run, self.task
        if (role, task) in self.episode_cache:
            return self.episode_cache[role, task]
        if run.env_config.family and task is None:
            raise UserError(f"a prompt for {run.env_config.name} needs a task, as in env_args={{'task': 7}}")
        is_loaded = hasattr(spec, "episode_lengths")  # in a checkout, data.Episodes is not icdt.data.Episodes
        sources = [file.source for file in spec.files] if is_loaded else registry.resolve_files(spec, run.env_config)
        if not (indices := [index for index, source in enumerate(sources) if source.task_index == task]):
            raise UserError(f"the {role} data has no file of task {task}")
        if is_loaded:
            if spec.env_config.robot != run.env_config.robot:
                raise UserError(f"the {role} episodes are for {spec.env_config.name}, not {run.env_config.name}")
            mask = torch.isin(spec.task_ids[spec.timesteps == 0], torch.tensor(indices))
            episodes = replace(spec.select_episodes(mask), files=[spec.files[index] for index in indices])
        else:
            sources, limit = [sources[index] for index in indices], run.model.max_timestep
            try:
                episodes = data.load(sources, replace(run.env_config, max_steps=limit))
            except UserError:  # it may have been recorded in the simulator of the training data instead
                if run.env_config == run.train_env_config.select_task(task):
                    raise
                episodes = data.load(sources, replace(run.train_env_config, max_steps=limit))
        if run.dataset["delayed"]:  # the model has only seen returns-to-go that are constant within an episode
            returns_to_go = episodes.episode_returns.float().repeat_interleave(episodes.episode_lengths)
            episodes = replace(episodes, returns_to_go=returns_to_go)
        return self.episode_cache.setdefault((role, task), episodes)


def find_segment_starts(episodes: Episodes, length: int) -> np.ndarray:
    """Return the rows from which `length` steps lie inside one episode."""
    if episodes.max_length < length:
        raise UserError(f"{episodes.name} has no episode as long as the prompt: {episodes.max_length} < {length} steps")
    return np.flatnonzero(episodes.remaining_steps.numpy() >= length)


def find_best_segment(episodes: Episodes, length: int) -> int:
    """Return the first row of the segment with the highest reward sum, the earliest on a tie."""
    if episodes.has_delayed_rewards or not episodes.rewards.any():
        cause = "each return on the last step" if episodes.rewards.any() else "only zero rewards"
        raise UserError(f"{episodes.name} has {cause}, so it has no best segment; use --expert with --segment")
    starts = find_segment_starts(episodes, length)
    # Differences of a cumulative sum would round unevenly, and so break ties at random.
    sums = np.convolve(episodes.rewards.numpy(), np.ones(length), "valid")
    return int(starts[sums[starts].argmax()])


def parse_segment_start(segment: str | tuple[int, int], episodes: Episodes) -> int:
    text = ":".join(map(str, segment)) if isinstance(segment, tuple | list) else str(segment)
    if not (match := re.fullmatch(r"(\d{1,18}):(\d{1,18})", text)):
        raise UserError(f"segment must be EPISODE:STEP, such as 3:120, not {text}")
    episode = check_range("the segment's episode", int(match[1]), int, 0, len(episodes.episode_lengths) - 1)
    step = check_range("the segment's step", int(match[2]), int, 0, int(episodes.episode_lengths[episode]) - 1)
    return int(episodes.episode_lengths[:episode].sum()) + step


def cut(episodes: Episodes, length: int = DEFAULT_PROMPT_LENGTH, start: int | None = None) -> Prompt:
    """Extract the segment at row `start`, by default the best one, with its own timesteps and returns-to-go."""
    check_range("length", length, int, 1, 2048)
    start = find_best_segment(episodes, length) if start is None else start
    start = check_range("start", start, int, 0, len(episodes) - 1)
    episode = int(torch.searchsorted(episodes.episode_lengths.cumsum(0), start, right=True))
    first_step, remaining_steps = int(episodes.timesteps[start]), int(episodes.remaining_steps[start]) - length
    if remaining_steps < 0:
        raise UserError(f"{length} steps from step {first_step} run past the end of episode {episode}")
    names = ("states", "actions", "rewards", "returns_to_go", "timesteps")
    columns = {name: getattr(episodes, name)[start : start + length].clone() for name in names}
    provenance = {
        "data": episodes.name,
        "sha256": episodes.sha256,
        "episode": episode,
        "first_step": first_step,
        "last_step": first_step + length - 1,
        "reward": float(columns["rewards"].double().sum()),
        "steps_to_fall": remaining_steps if episodes.terminated[episode] else None,  # high rewards often precede one
    }
    return Prompt(**columns, provenance=provenance)


def build_none_prompt(inputs: PromptData) -> Prompt:
    """No prompt."""
    return Prompt()


def build_paper_prompt(inputs: PromptData) -> Prompt:
    """The best expert segment, pinned, with its own timesteps and returns-to-go."""
    expert = inputs.load_expert_episodes()
    start = None if inputs.segment is None else parse_segment_start(inputs.segment, expert)
    return cut(expert, inputs.prompt_length, start)


def build_sliding_prompt(inputs: PromptData) -> Prompt:
    """The same segment as the initial history, which slides out."""
    return replace(build_paper_prompt(inputs), pinned=False)


def build_rebased_prompt(inputs: PromptData) -> Prompt:
    """Like paper, with timesteps from 0 and returns-to-go that count down to the target."""
    return replace(build_paper_prompt(inputs), timesteps=None, returns_to_go=None)


def build_short_prompt(inputs: PromptData) -> Prompt:
    """Control: no prompt, with the history length of paper."""
    return Prompt(live=Prompt(states=range(inputs.prompt_length)).get_history_length(inputs.run.recipe.context_length))


def build_random_prompt(inputs: PromptData) -> Callable[[int], Prompt]:
    """Control: a random expert segment for each episode."""
    expert, length = inputs.load_expert_episodes(), inputs.prompt_length
    starts = find_segment_starts(expert, length)
    return lambda seed: cut(expert, length, int(np.random.default_rng([seed, 1]).choice(starts)))


def build_own_prompt(inputs: PromptData) -> Prompt:
    """Control: the best segment of the training data."""
    return cut(inputs.load_training_episodes(), inputs.prompt_length)


def build_wrong_prompt(inputs: PromptData) -> Prompt:
    """Control, in a family: the prompt of the task with the most distant goal."""
    family, task = inputs.run.env_config.family, inputs.task
    if not family or task is None:
        raise UserError("the arm wrong needs a family of tasks, such as cheetah-vel")
    farthest_task = max(family.evaluation_tasks, key=lambda other: abs(family.goals[other] - family.goals[task]))
    return build_paper_prompt(inputs.select_task(farthest_task))


def build_search_prompt(inputs: PromptData) -> Search:
    """The best of several random expert segments, by rollouts on other reset seeds. Every second one is rebased."""
    sample_segment = build_random_prompt(inputs)
    segments = [sample_segment(inputs.seed * CANDIDATE_COUNT + index) for index in range(CANDIDATE_COUNT)]
    segments[::2] = [replace(segment, timesteps=None, returns_to_go=None) for segment in segments[::2]]
    return Search([Prompt(), *segments])


def build_target_search_prompt(inputs: PromptData) -> Search:
    """Control: no prompt, and the same search over target returns from 0.25 to 3 times the default."""
    default = inputs.run.dataset["target"]
    offsets = np.linspace(-0.75, 2, CANDIDATE_COUNT) * (abs(default) or float(inputs.run.normalizer.return_scale))
    return Search([Prompt(), *(Prompt(target_return=default + offset) for offset in offsets.tolist())])


def build_retrieve_prompt(inputs: PromptData) -> Prompt:
    """The expert steps nearest to the current state, retrieved at each step."""
    run = inputs.run
    if not isinstance(run.model, retrieval.RetrievalTransformer):
        source = run.dataset["sources"][0]
        env = source if source in registry.DATASET_NAMES else f"{run.env_config.name} --data {shlex.quote(source)}"
        raise UserError(f"retrieve needs its own recipe: python train.py --env {env} --recipe prompted --out DIR")
    expert = inputs.load_expert_episodes()
    return Prompt(
        live=min(run.recipe.context_length, retrieval.FALLBACK_HISTORY_LENGTH),
        retriever=retrieval.Retriever(run.model, retrieval.build_index(expert, run.normalizer)),
        provenance={"data": expert.name, "sha256": expert.sha256, "retrieved": run.recipe.neighbor_count},
    )


ARMS: dict[str, Callable[[PromptData], PromptSource | Search]] = {
    "none": build_none_prompt,
    "paper": build_paper_prompt,
    "sliding": build_sliding_prompt,
    "rebased": build_rebased_prompt,
    "short": build_short_prompt,
    "random": build_random_prompt,
    "own": build_own_prompt,
    "wrong": build_wrong_prompt,
    "search": build_search_prompt,
    "search-target": build_target_search_prompt,
    "retrieve": build_retrieve_prompt,
}


def build_prompt(arm: str | PromptSource, inputs: PromptData) -> PromptSource | Search:
    if not isinstance(arm, str):
        return arm
    if arm not in ARMS:
        raise UserError(f"unknown arm {arm!r}: use {', '.join(ARMS)}, and name the run before --icl")
    is_empty = check_range("prompt_len", inputs.prompt_length, int, 0, 2048) == 0
    return Prompt() if is_empty and arm not in ("retrieve", "search-target") else ARMS[arm](inputs)
