"""From a D4RL file to training batches.

A D4RL file is one flat table with a row per step: observations, actions, rewards, terminals and timeouts.
The steps stay in that table. An episode is a range of its rows, and a task is a range of episodes.
A batch is gathered by index and normalized when it is drawn, so memory holds the data once.
"""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icdt import UserError, envs, files
from icdt.datasets import registry, validation
from icdt.datasets.download import D4RL_CHECKSUMS
from icdt.datasets.formats import StepTable, concatenate_tables, read_step_table
from icdt.datasets.registry import DatasetFile, DatasetSpec
from icdt.envs import EnvConfig, EnvInfo
from icdt.recipes import Recipe
from model import StepBatch, concatenate_steps

SAMPLER_VERSION = 2  # increment it whenever the same recipe and seed give other batches
WINDOW_FRACTIONS = (0.08, 0.2, 0.5, 1)  # of the context, under `variable_window_length`
PROMPT_FRACTIONS = (0, 0.25, 0.5, 1, 1, 1, 1, 1)  # of `prompt_length`, so that shorter prompts and none work too
RANK_SAMPLING_MIN_STEPS = 200_000
STEP_COLUMNS = ("states", "actions", "rewards", "returns_to_go", "timesteps", "remaining_steps", "task_ids")
EPISODE_COLUMNS = ("episode_returns", "episode_lengths", "terminated")


class FileMetadata(NamedTuple):
    source: DatasetFile
    sha256: str
    dropped_row_count: int  # after the last complete episode
    has_delayed_rewards: bool  # each return is on its episode's last step, although the simulator's rewards are dense


@dataclass(frozen=True, kw_only=True)
class Episodes:
    files: list[FileMetadata]
    env_config: EnvConfig
    has_delayed_rewards: bool
    # One row per step, in the simulator's units:
    states: Tensor
    actions: Tensor
    rewards: Tensor
    returns_to_go: Tensor  # including the step's own reward
    timesteps: Tensor
    remaining_steps: Tensor  # to the episode's end, including this step
    task_ids: Tensor  # ascending: the index of the task's first file
    # One row per episode:
    episode_returns: Tensor
    episode_lengths: Tensor
    terminated: Tensor  # it ended before the time limit, by the simulator's rule

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def name(self) -> str:
        return registry.format_dataset_name([file.source for file in self.files], self.env_config)

    @property
    def sha256(self) -> str:
        return combine_hashes([file.sha256 for file in self.files])

    @cached_property
    def max_length(self) -> int:
        return int(self.episode_lengths.max())

    def select_episodes(self, mask: Tensor) -> "Episodes":
        rows = mask.repeat_interleave(self.episode_lengths)
        columns = {name: getattr(self, name)[rows] for name in STEP_COLUMNS}
        return replace(self, **columns, **{name: getattr(self, name)[mask] for name in EPISODE_COLUMNS})


def combine_hashes(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def read_file(source: DatasetFile, config: EnvConfig, info: EnvInfo) -> tuple[StepTable, FileMetadata]:
    """Read the complete episodes of one file, and check them against the simulator."""
    config, is_d4rl = config.select_task(source.task_index), source.identifier in D4RL_CHECKSUMS
    with ThreadPoolExecutor(1) as pool:
        sha256 = pool.submit(files.compute_sha256, source.path)  # on a second core, while h5py decompresses
        table, dropped_row_count = read_step_table(source.path, info.max_episode_steps, is_verified=is_d4rl)
    if is_d4rl and sha256.result() != D4RL_CHECKSUMS[source.identifier][1]:
        raise UserError(f"{source.path} is not D4RL's {source.name}: its SHA-256 differs. Move it, or use --data")
    if config.family and table.observations.shape[1] == info.state_dim + 3:  # Prompt-DT appends the torso's position
        table = table._replace(observations=table.observations[:, : info.state_dim].copy())
    validation.check_dimensions(source.path, table, config, info)
    if sha256.result() not in (checksum for _, checksum in D4RL_CHECKSUMS.values()):
        validation.check_values(source.path, table, config, info)
    has_delayed_rewards = validation.has_delayed_rewards(table, config)
    return table, FileMetadata(source, sha256.result(), dropped_row_count, has_delayed_rewards)


def load(spec: DatasetSpec, simulator: EnvConfig | str) -> Episodes:
    """Read one or several files, and split them into episodes. An episode ends after a terminal or a timeout."""
    config = envs.parse_env_name(simulator) if isinstance(simulator, str) else simulator
    sources, info = registry.resolve_files(spec, config), envs.inspect_env(config)
    tables, metadata = zip(*(read_file(source, config, info) for source in sources), strict=True)
    rewarded_files = [file for table, file in zip(tables, metadata, strict=True) if table.rewards.any()]
    if len(paths := {file.has_delayed_rewards: file.source.path for file in rewarded_files}) > 1:
        raise UserError(f"{paths[True]} has each return on the episode's last step, and {paths[False]} does not")
    first_indices: dict[object, int] = {}
    file_task_ids = [first_indices.setdefault(source.task_key, index) for index, source in enumerate(sources)]
    task_ids = np.array(file_task_ids, np.int32).repeat([len(table.rewards) for table in tables])
    table = concatenate_tables(list(tables))

    ends = table.episode_ends
    lengths = np.diff(ends, prepend=0)
    remaining_steps = np.repeat(ends.astype(np.int32), lengths) - np.arange(ends[-1], dtype=np.int32)
    # A return-to-go is the cumulative reward at the episode's end minus that before the step, summed in float64.
    cumulative_rewards = np.zeros(ends[-1] + 1)
    np.cumsum(table.rewards, dtype=np.float64, out=cumulative_rewards[1:])
    columns = {
        "states": table.observations,
        "actions": table.actions,
        "rewards": table.rewards,
        "returns_to_go": (np.repeat(cumulative_rewards[ends], lengths) - cumulative_rewards[:-1]).astype(np.float32),
        "timesteps": np.repeat(lengths.astype(np.int32), lengths) - remaining_steps,
        "remaining_steps": remaining_steps,
        "task_ids": task_ids,
        "episode_returns": cumulative_rewards[ends] - cumulative_rewards[ends - lengths],
        "episode_lengths": lengths,
        "terminated": table.terminals[ends - 1] & (lengths < info.max_episode_steps) & (config.robot != "halfcheetah"),
    }
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    has_delayed_rewards = any(file.has_delayed_rewards for file in rewarded_files or metadata)
    return Episodes(files=list(metadata), env_config=config, has_delayed_rewards=has_delayed_rewards, **tensors)


def split_episodes(episodes: Episodes) -> tuple[Episodes, Episodes | None]:
    """Hold out one episode in twenty for validation. Every seed gets the same split."""
    count = len(episodes.episode_lengths)
    mask = torch.randperm(count, generator=torch.Generator().manual_seed(0)) < count // 20
    return (episodes.select_episodes(~mask), episodes.select_episodes(mask)) if mask.any() else (episodes, None)


def compute_target_return(episodes: Episodes) -> float:
    """Return the default return-to-go at the start of an evaluation episode."""
    config, returns = episodes.env_config, episodes.episode_returns
    if not episodes.rewards.any():
        return 0.0
    if config.name == "halfcheetah" and returns.max() > 9000:  # the data includes experts
        return 12000.0
    if benchmark := envs.ROBOTS.get(config.name) or config.family:
        return float(benchmark.target_return)
    # The best return may owe to an easy initial state, and be unreachable from the others. So take the best return
    # among episodes with similar initial states, and its median over the initial states.
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(returns), generator=generator)[:20_000]
    is_complete = (episodes.terminated | (episodes.episode_lengths >= 0.95 * episodes.max_length))[order]
    if returns[order][is_complete].max() <= 0:  # with negative rewards, a fragment would rank best
        order = order[is_complete]
    initial_states = episodes.states[episodes.timesteps == 0][order].double()
    initial_states /= initial_states.std(0, correction=0) + 1e-9
    initial_states += 1e-3 * torch.randn(initial_states.shape, generator=generator)  # breaks ties at random
    distances = torch.cdist(initial_states[:500], initial_states)
    # More neighbors find rare experts. The cap of about 15% keeps one easy episode out of most neighborhoods.
    neighbor_count = math.ceil(min(1.5 * len(order) ** 0.5, 0.15 * len(order) + 0.8))
    neighbors = distances.topk(neighbor_count, largest=False).indices
    return float(returns[order][neighbors].amax(1).median())


class Normalizer(NamedTuple):
    """Converts between the simulator's units and the model's. It is fitted to the training data."""

    state_mean: Tensor
    state_std: Tensor
    return_scale: Tensor
    action_low: Tensor
    action_high: Tensor

    @classmethod
    def fit(cls, episodes: Episodes) -> "Normalizer":
        chunks, zero = episodes.states.split(2**16), torch.zeros(())  # float64 sums without a float64 copy
        mean = sum((chunk.double().sum(0) for chunk in chunks), zero) / len(episodes)
        std = (sum(((chunk - mean).square().sum(0) for chunk in chunks), zero) / len(episodes)).sqrt()
        # The official code divides a constant column by 1e-6, so that any change in a rollout dominates the input.
        std = torch.where(std < 1e-6, 1, std + 1e-6)
        config, info = episodes.env_config, envs.inspect_env(episodes.env_config)
        return_scale = 10.0 ** math.floor(math.log10(float(episodes.returns_to_go.abs().max()) or 1))  # to below 10
        if config.physics == "d4rl":
            return_scale = config.family.return_scale if config.family else 1000  # the official values
        values = mean, std, return_scale, info.action_low, info.action_high
        return cls(*(torch.as_tensor(value).float() for value in values))

    def normalize_steps(self, returns_to_go: Tensor, states: Tensor, actions: Tensor, timesteps: Tensor) -> StepBatch:
        states, actions = self.normalize_states(states), self.normalize_actions(actions)
        return StepBatch(returns_to_go.float()[..., None] / self.return_scale, states, actions, timesteps.long())

    def normalize_states(self, states: Tensor) -> Tensor:
        return (states.float() - self.state_mean) / self.state_std

    def normalize_actions(self, actions: Tensor) -> Tensor:
        """Map the action bounds to [-1, 1]. Actions beyond them are clipped, as a simulator clips them."""
        center, half_range = (self.action_high + self.action_low) / 2, (self.action_high - self.action_low) / 2
        return ((actions.float() - center) / half_range.clamp(min=1e-12)).clamp(-1, 1)

    def denormalize_actions(self, actions: Tensor) -> Tensor:
        center, half_range = (self.action_high + self.action_low) / 2, (self.action_high - self.action_low) / 2
        return (center + half_range * actions).clamp(self.action_low, self.action_high)


def gather_windows(episodes: Episodes, normalizer: Normalizer, starts: Tensor, length: int) -> tuple[StepBatch, Tensor]:
    """Return the `length` steps from each start row, and a mask that is False after the episode's end."""
    offsets, remaining_steps = torch.arange(length), episodes.remaining_steps[starts, None]
    rows = starts[:, None] + offsets.minimum(remaining_steps - 1)  # (B, T); the padding repeats the last step
    columns = episodes.returns_to_go, episodes.states, episodes.actions, episodes.timesteps
    return normalizer.normalize_steps(*(column[rows] for column in columns)), offsets < remaining_steps


def get_batch(episodes: Episodes, normalizer: Normalizer, recipe: Recipe, batch_size: int) -> tuple[StepBatch, Tensor]:
    """Return random windows, and the mask of the steps in the loss. The paper's recipe takes none of the branches."""
    prompt_length = 0
    if recipe.prompt_length:
        prompt_length = min(sample_fraction(recipe.prompt_length, PROMPT_FRACTIONS), recipe.context_length - 1)
    length = min(recipe.context_length - prompt_length, episodes.max_length)
    if recipe.variable_window_length:  # shorter windows are less correlated; their number grows to compensate
        short_length = max(1, sample_fraction(length, WINDOW_FRACTIONS))
        batch_size, length = batch_size * length // short_length, short_length

    starts = torch.randint(len(episodes), (batch_size,))  # uniform over all steps, as in the official code
    if recipe.rank_exponent and torch.rand(()) < len(episodes) / RANK_SAMPLING_MIN_STEPS:  # a small file needs them all
        # The best of n + 1 rows has a probability proportional to its episode's rank to the power n.
        candidates = sample_same_task_rows(episodes, starts[:, None].expand(-1, int(recipe.rank_exponent) + 1))
        episode_returns = episodes.returns_to_go[candidates - episodes.timesteps[candidates]]
        starts = candidates.gather(1, episode_returns.argmax(1, keepdim=True))[:, 0]
    if recipe.variable_window_length:  # the drawn row may be anywhere in its window, so more windows begin an episode
        starts = starts - torch.randint_like(starts, length).minimum(episodes.timesteps[starts])
    if recipe.oversample_episode_starts:  # the gait is selected there
        timesteps = episodes.timesteps[starts]
        earlier_timesteps = (timesteps + length) * torch.rand(batch_size) - length / 2
        starts = starts - timesteps + earlier_timesteps.long().clamp(min=0).minimum(timesteps)
    steps, mask = gather_windows(episodes, normalizer, starts, length)

    if recipe.augmentation_std:
        steps = augment_steps(episodes, normalizer, starts, steps, recipe.augmentation_std)
    if prompt_length:  # a segment of the same task is prepended, so that the model learns to read a prompt
        rows = sample_same_task_rows(episodes, starts)
        rows -= (prompt_length - episodes.remaining_steps[rows]).clamp(min=0).minimum(episodes.timesteps[rows])
        prompt, _ = gather_windows(episodes, normalizer, rows, prompt_length)
        steps, mask = concatenate_steps(prompt, steps), F.pad(mask, (prompt_length, 0))
    return steps, mask


def sample_fraction(length: int, fractions: tuple[float, ...]) -> int:
    return round(length * fractions[int(torch.randint(len(fractions), ()))])


def sample_same_task_rows(episodes: Episodes, rows: Tensor) -> Tensor:
    task_ids = episodes.task_ids[rows].contiguous()
    first, end = (torch.searchsorted(episodes.task_ids, task_ids, right=right) for right in (False, True))
    return first + torch.randint(2**62, rows.shape) % (end - first)


def augment_steps(
    episodes: Episodes, normalizer: Normalizer, starts: Tensor, steps: StepBatch, std: float
) -> StepBatch:
    """Move each state and action along the line through a similar step of the same task, and add state noise.

    A few episodes of one task hardly differ, so a model fitted to them alone cannot recover from a deviation.
    """
    B, T, _ = steps.states.shape
    rows = sample_same_task_rows(episodes, starts[:, None].expand(-1, 500))
    candidates = normalizer.normalize_states(episodes.states[rows])
    nearest = torch.cdist(steps.states, candidates).topk(4, largest=False).indices
    similar = rows.gather(1, nearest.gather(2, torch.randint(4, (B, T, 1)))[..., 0])
    coefficient, magnitude = torch.randn(2, B, T, 1)
    states = steps.states.lerp(normalizer.normalize_states(episodes.states[similar]), coefficient)
    return steps._replace(
        returns_to_go=steps.returns_to_go + std / 2 * torch.randn(B, 1, 1),  # a target is seldom the data's return
        states=states + std * magnitude * candidates.std(1, keepdim=True) * torch.randn_like(states),
        actions=steps.actions.lerp(normalizer.normalize_actions(episodes.actions[similar]), coefficient).clamp(-1, 1),
    )
