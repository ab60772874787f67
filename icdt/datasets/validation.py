"""Checking a table of steps against its simulator.

For the three robots and the task families, recorded steps are replayed. Other simulators cannot be set to a recorded
state, so their data is refused only on certain evidence.
"""

import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from icdt import UserError, envs
from icdt.datasets.formats import StepTable
from icdt.envs import EnvConfig, EnvInfo

REPLAY_ROW_COUNT = 200
# Limits of the median replay error, relative to the distance that the state moved. Sensor noise of 5% and stock
# physics stay below them; a wrong offset, unit, robot or row order is above them.
MAX_STATE_ERROR = {"hopper": 0.65, "walker2d": 0.65, "halfcheetah": 0.17}
MAX_STATE_BIAS = 0.25  # the part of that error along the recorded change: noise averages out, and wrong units do not


def check_dimensions(path: Path, table: StepTable, config: EnvConfig, info: EnvInfo) -> None:
    state_dim, action_dim = table.observations.shape[1], table.actions.shape[1]
    if (state_dim, action_dim) != (info.state_dim, len(info.action_low)):
        raise UserError(
            f"{path} has {state_dim} observation and {action_dim} action dimensions, "
            f"but {config.name} has {info.state_dim} and {len(info.action_low)}: is it another robot's data?"
        )


def check_values(path: Path, table: StepTable, config: EnvConfig, info: EnvInfo) -> None:
    """Raise UserError if the simulator cannot have produced `table`. This may set missing `timeouts`."""
    actions = _subsample_rows(table.actions, 10_000)
    overshoot = _compute_overshoot(actions, info.action_low, info.action_high)
    if (overshoot > 1 / 8).mean() > 0.2 or np.median(overshoot, axis=0).max() > 1:  # unclipped noise overshoots less
        raise UserError(
            f"{path}: {(overshoot > 0).mean():.0%} of the actions are outside the simulator's bounds, from "
            f"{actions.min():.3g} to {actions.max():.3g}; store them in its units, clipped if it clips them"
        )
    inner_rows = np.flatnonzero(~(table.terminals | table.timeouts))  # their next row is in the same episode
    if config.robot:
        return _check_robot(path, table, config, inner_rows)

    with envs.create_base_env(config) as env:
        space: Any = env.observation_space
        initial_state = np.array(env.reset(seed=0)[0])
        state_changes = (env.step(table.actions[0].copy())[0] != initial_state).any()
    is_constant = not any(
        (table.observations[rows] != table.observations[rows + 1]).any()
        for rows in np.array_split(inner_rows, len(inner_rows) // 2**16 + 1)
    )
    if is_constant and state_changes and len(inner_rows):
        raise UserError(f"{path}: the observations never change within an episode; copy each one when recording it")
    # Simulators often leave their declared bounds during an episode, so only first observations are compared.
    first_states = np.vstack([initial_state, table.observations[table.episode_ends[:-1]]])
    is_outside = _compute_overshoot(first_states, space.low, space.high).max(1) > 0.05
    if not is_outside[0] and is_outside.mean() > 0.2:
        raise UserError(f"{path}: episodes start outside the simulator's observation bounds; use its own units")


def has_delayed_rewards(table: StepTable, config: EnvConfig) -> bool:
    """Whether only last steps have rewards in `table`, while its actions get earlier rewards from the simulator."""
    ends = table.episode_ends
    if np.count_nonzero(table.rewards) > np.count_nonzero(table.rewards[ends - 1]) or len(ends) == ends[-1]:
        return False
    with envs.create_base_env(config) as env:
        env.reset(seed=0)
        for row in range(min(2000, ends[-1])):
            _, reward, terminated, truncated, _ = env.step(table.actions[row].copy())
            if terminated or truncated:
                env.reset()
            elif reward:
                return True
    return False


def _subsample_rows(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.random.default_rng(0).integers(len(rows), size=count)]


def _compute_overshoot(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the distance beyond the bounds as a fraction of their range, or 0."""
    return np.maximum(low - values, values - high).clip(0) / np.maximum(high.astype(float) - low, 1e-12)


def _check_robot(path: Path, table: StepTable, config: EnvConfig, inner_rows: np.ndarray) -> None:
    rows = _subsample_rows(inner_rows, 10 * REPLAY_ROW_COUNT)
    if config.robot != "halfcheetah":  # observed velocities are clipped to 10, which loses the state
        rows = rows[np.abs(table.observations[rows]).max(1) < 10]
    rows = _subsample_rows(rows, REPLAY_ROW_COUNT)
    ends = table.episode_ends
    if table.terminals[ends[1:] - 1][np.diff(ends) == 1].sum() > max(5, len(ends) / 2):
        raise UserError(f"{path}: most episodes terminate in their first step; flag only each episode's last row")
    # --env-arg may describe the recording, or a change for the rollouts alone.
    default_config = EnvConfig(config.name, old_margins=config.old_margins).select_task(config.kwargs.get("task"))
    problems = []
    for candidate in [config] if config == default_config else [config, default_config]:
        with envs.create_base_env(candidate) as env:
            if env.observation_space.shape != table.observations.shape[1:]:
                continue
            if not (problem := _find_replay_mismatch(env, table, rows, config)):
                return _mark_resets(path, env, table, inner_rows)
            problems.append(problem)
    if problems:
        raise UserError(f"{path} does not replay in {config.name}: {problems[0]}")


def _replay_rows(env: gym.Env, table: StepTable, rows: np.ndarray) -> np.ndarray:
    """Return (3, rows): the next state's relative error, its part along the recorded change, and the reward."""
    base: Any = env.unwrapped
    outputs = np.zeros((3, len(rows)))
    env.reset(seed=0)
    for index, row in enumerate(rows):
        state, next_state = table.observations[row : row + 2].astype(float)
        hidden_positions = np.zeros(base.model.nq + base.model.nv - len(state))  # the distance run
        base.set_state(*np.split(np.append(hidden_positions, state), [base.model.nq]))
        with warnings.catch_warnings(action="ignore"):  # states in other units can make the physics unstable
            replayed_state, reward, *_ = env.step(table.actions[row])
        error, change = replayed_state - next_state, next_state - state
        distance = np.linalg.norm(change) + 1e-3
        outputs[:, index] = np.linalg.norm(error) / distance, error @ change / distance**2, reward
    return outputs


def _find_replay_mismatch(env: gym.Env, table: StepTable, rows: np.ndarray, config: EnvConfig) -> str | None:
    if not len(rows):
        return None
    errors, biases, rewards = _replay_rows(env, table, rows)
    state_error = np.median(errors)
    if not state_error < MAX_STATE_ERROR[str(config.robot)] or abs(np.median(biases)) > MAX_STATE_BIAS:
        return (
            f"the next observation is off by {state_error:.0%} of its change. It may be another robot's data, in other "
            "units, not in time order, or have each action beside another observation than the one it was taken in"
        )
    if table.rewards[rows].any():
        error, tolerance = np.median(np.abs(rewards - table.rewards[rows])), 0.02 + 2 * state_error
    elif table.rewards.any():  # delayed rewards: the mean is compared, within its sampling error
        error = abs(rewards.mean() - table.rewards.mean(dtype=float))
        tolerance = 0.1 * abs(rewards.mean()) + 0.05 + 5 * rewards.std() / np.sqrt(len(rows))
    else:
        return None
    advice = "check the task index in the file name" if config.family else "check the units of 'rewards'"
    return f"'rewards' differs from the simulator's by {error:.3g} per step; {advice}" if error > tolerance else None


def _mark_resets(path: Path, env: gym.Env, table: StepTable, inner_rows: np.ndarray) -> None:
    """Find unflagged episode ends: the next row lies in the reset distribution, and the physics cannot lead there."""
    initial_states = np.array([env.reset(seed=seed)[0] for seed in range(30)])
    center, radius, rows = initial_states.mean(0), 6 * initial_states.std(0) + 1e-3, inner_rows
    for column in reversed(range(len(center))):  # each column rules out most remaining rows
        rows = rows[np.abs(table.observations[rows + 1, column] - center[column]) < radius[column]]
    rows = rows[(np.abs(table.observations[rows] - center) > 3 * radius).any(1)]
    rows = rows[:10_000][_replay_rows(env, table, rows[:10_000])[0] > 0.65]
    if len(rows) and (not table.timeouts.any() or len(rows) > len(table.episode_ends) / 10):
        raise UserError(
            f"{path}: the simulator is reset after row {rows[0]:,} without a terminal or timeout; 'timeouts' must mark "
            "the last row of each truncated episode, and a vector environment's reset rows must be dropped"
        )
    table.timeouts[rows] = True  # isolated cases, as where two files were concatenated
