"""Simulators: D4RL's three robots in the physics of their recording, Prompt-DT's task families, and any gymnasium id.

D4RL was recorded on MuJoCo 2.0. Stock gymnasium is a different simulator, and gives different scores.
`create_base_env` reverts the changes: capsule inertia, contact margins, Walker2d's foot, and the terminal reward.
"""

import importlib
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np

from icdt import UserError
from icdt.cli import check_list, check_range

MAX_EPISODE_STEPS = 100_000  # the timestep embedding has one row per step
TASK_EPISODE_STEPS = 200
VELOCITY_INDEX = 8  # HalfCheetah's forward velocity, in its observation
TRAJECTORY_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")
Arrays = dict[str, np.ndarray]


class RobotSpec(NamedTuple):
    env_id: str
    xml_file: str  # the model of gym's -v2; Walker2d-v5's default doubles the friction of one foot
    reference_returns: tuple[float, float]  # D4RL's scores of 0 and 100
    target_return: float


class TaskFamily(NamedTuple):
    """Prompt-DT's benchmarks (Xu et al. 2022): one HalfCheetah, and a reward function for each goal."""

    goals: list[float]
    reward_function: Callable[[float, float], float]  # of the velocity and the goal
    test_tasks: tuple[int, ...]  # never trained on
    target_return: float
    return_scale: float

    @property
    def evaluation_tasks(self) -> list[int]:
        return list(self.test_tasks or range(len(self.goals)))


ROBOTS = {
    "hopper": RobotSpec("Hopper-v5", "hopper.xml", (-20.272305, 3234.3), 3600),
    "walker2d": RobotSpec("Walker2d-v5", "walker2d.xml", (1.629008, 4592.3), 5000),
    "halfcheetah": RobotSpec("HalfCheetah-v5", "half_cheetah.xml", (-280.178953, 12135.0), 6000),
}
FAMILIES = {
    "cheetah-vel": TaskFamily(
        [round(0.075 * (i + 1), 3) for i in range(40)], lambda v, goal: -abs(v - goal), (2, 7, 15, 23, 26), 0, 500
    ),
    "cheetah-dir": TaskFamily([1, -1], lambda v, goal: goal * v, (), 1500, 1000),
}


@dataclass(frozen=True)
class EnvConfig:
    """Plain values that rebuild an environment. The field names are keys in checkpoints and results."""

    name: str  # a key of ROBOTS or FAMILIES, or a gymnasium id, which may follow "module:"
    kwargs: dict[str, Any] = field(default_factory=dict)  # in a family, this includes "task"
    max_steps: int | None = None  # overrides the registered episode limit
    old_margins: bool = False  # the data was recorded before MuJoCo 3.5
    reference: tuple[float, float] | None = None  # the returns that score 0 and 100, if the dataset has them

    @property
    def family(self) -> TaskFamily | None:
        return FAMILIES.get(self.name)

    @property
    def robot(self) -> str | None:
        """The key of ROBOTS that is simulated, in D4RL's or in stock physics."""
        stock = {robot.env_id[:-1]: name for name, robot in ROBOTS.items()}
        return "halfcheetah" if self.family else self.name if self.name in ROBOTS else stock.get(self.name[:-1])

    @property
    def physics(self) -> str:
        return "d4rl" if self.name in ROBOTS or self.family else "stock, old margins" if self.old_margins else "stock"

    @property
    def max_episode_steps(self) -> int | None:
        """The episode limit, if it is known without an import."""
        spec = gym.registry.get(ROBOTS[self.name].env_id if self.name in ROBOTS else self.name.rpartition(":")[2])
        return self.max_steps or (TASK_EPISODE_STEPS if self.family else getattr(spec, "max_episode_steps", None))

    def replace_kwargs(self, kwargs: Mapping[str, Any]) -> "EnvConfig":
        kwargs = self.kwargs | dict(kwargs)
        return replace(self, max_steps=kwargs.pop("max_episode_steps", self.max_steps), kwargs=kwargs)

    def select_task(self, task: int | None) -> "EnvConfig":
        return self.replace_kwargs({"task": task}) if self.family and task is not None else self

    def resolve_tasks(self, tasks: Sequence[int] | None) -> list[int | None]:
        """Return the tasks to evaluate. Outside a family, the only task is None."""
        if not self.family:
            if tasks is not None:
                raise UserError(f"{self.name} is not a family of tasks")
            return [None]
        default = [self.kwargs["task"]] if "task" in self.kwargs else self.family.evaluation_tasks
        tasks = check_list("tasks", default if tasks is None else tasks)
        return [check_range("task", task, int, 0, len(self.family.goals) - 1) for task in tasks]

    def normalize_return(self, episode_return: float) -> float | None:
        """Return D4RL's normalized score, or None without reference returns."""
        reference = ROBOTS[self.name].reference_returns if self.name in ROBOTS else self.reference
        return 100 * (episode_return - reference[0]) / (reference[1] - reference[0]) if reference else None


def parse_env_name(name: str, parent: EnvConfig | None = None) -> EnvConfig:
    """Parse a name that the user typed: "module:Id" imports the module, so a name from a file must not come here.

    "Hopper-v5" is gymnasium's; "hopper", "hopper-medium" and gym's "Hopper-v2" are D4RL's.
    If the name is that of `parent`, the result keeps the arguments of `parent`.
    """
    module, _, env_id = name.rpartition(":")
    if module:
        sys.path.insert(0, directory := str(Path.cwd()))
        try:
            importlib.invalidate_caches()
            importlib.import_module(module)
        except Exception as error:  # the user's code can raise anything
            raise UserError(f"cannot import {module} from {directory}: {_format_error(error)}") from error
        finally:
            sys.path.remove(directory)
    elif name not in gym.registry or name[:-3] + "-v5" in (robot.env_id for robot in ROBOTS.values()):
        pattern = rf"({'|'.join([*ROBOTS, *FAMILIES])})(-(medium|expert|novice|skilled|levels).*|-(sim|v2|v3)(-.*)?)?"
        if match := re.fullmatch(pattern, name.lower().replace("_", "-")):
            name = env_id = match[1]
    return replace(parent, name=name) if parent and parent.name.rpartition(":")[2] == env_id else EnvConfig(name)


def make_env(env_config: str | EnvConfig, **kwargs: Any) -> gym.Env:
    """Create the environment of every rollout, as in make_env("hopper") or make_env("cheetah-vel", task=7)."""
    env_config = parse_env_name(env_config) if isinstance(env_config, str) else env_config
    env = create_base_env(env_config.replace_kwargs(kwargs))
    return env  # a wrapper added here applies to every rollout, and not to the validation of datasets


def create_base_env(config: EnvConfig) -> gym.Env:
    mujoco.set_mju_user_warning(_handle_mujoco_warning)
    kwargs, family = dict(config.kwargs), config.family
    if family and (task := kwargs.pop("task", None)) not in range(len(family.goals)):
        raise UserError(f"{config.name} needs a task from 0 to {len(family.goals) - 1}, not {task!r}")
    module, _, env_id = config.name.rpartition(":")  # gym.make would import the module
    if module and module not in sys.modules:
        raise UserError(f"a name in a file never imports code; if you trust it, add --env {shlex.quote(config.name)}")
    if config.physics == "d4rl":
        robot = ROBOTS[str(config.robot)]
        env_id, kwargs = robot.env_id, {"xml_file": robot.xml_file} | kwargs
    if env_id not in gym.registry:
        raise UserError(
            f"unknown simulator {config.name!r}: use {', '.join([*ROBOTS, *FAMILIES])}, a gymnasium id such as Ant-v5, "
            f"or --env MODULE:{env_id} with the module that registers it"
        )
    try:
        env = gym.make(env_id, max_episode_steps=config.max_episode_steps, disable_env_checker=True, **kwargs)
    except Exception as error:
        raise UserError(f"cannot create the simulator {config.name} with {kwargs}: {_format_error(error)}") from error
    if not all(isinstance(s, gym.spaces.Box) and len(s.shape) == 1 for s in (env.observation_space, env.action_space)):
        raise UserError(f"{config.name} does not have flat continuous observations and actions")

    base: Any = env.unwrapped
    if config.physics != "stock" and hasattr(base, "model") and mujoco.mj_version() >= 3_005_000:
        base.model.geom_margin[:] /= 2  # the margins of two geoms now add up; before, the larger one applied
    if config.physics == "d4rl":
        reference_model = _build_cylinder_model(base.fullpath, base.model.body_inertia.tobytes())
        for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
            getattr(base.model, name)[:] = getattr(reference_model, name)
        mujoco.mj_setConst(base.model, base.data)
    if family:
        return TaskRewardWrapper(env, family, int(task))
    return TerminalHealthyReward(env) if config.name in ("hopper", "walker2d") else env


class TerminalHealthyReward(gym.Wrapper):
    """D4RL's rewards include the healthy reward on the terminal step."""

    def step(self, action: np.ndarray) -> tuple:
        state, reward, terminated, truncated, info = self.env.step(action)
        missing_reward = 0 if info["reward_survive"] else self.get_wrapper_attr("_healthy_reward")
        return state, float(reward) + missing_reward, terminated, truncated, info


class TaskRewardWrapper(gym.Wrapper):
    def __init__(self, env: gym.Env, family: TaskFamily, task: int) -> None:
        super().__init__(env)
        self.reward_function, self.goal = family.reward_function, family.goals[task]

    def step(self, action: np.ndarray) -> tuple:
        state, _, terminated, truncated, info = self.env.step(action)
        reward = self.reward_function(info["x_velocity"], self.goal) - 0.05 * np.square(action).sum()
        return state, float(reward), terminated, truncated, info


@cache
def _build_cylinder_model(xml_path: str, cache_key: bytes) -> mujoco.MjModel:
    """Compile with MuJoCo 2.0's inertia, which treated a capsule as a cylinder that is one radius longer."""
    spec = mujoco.MjSpec.from_file(xml_path)
    total_mass = getattr(spec.compiler, "settotalmass", -1)  # HalfCheetah's; it is deprecated, so it is applied below
    if total_mass > 0:
        spec.compiler.settotalmass = -1
    model = spec.compile()
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = model.geom_size[geom.id]
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            geom.size = [radius, half_length + radius / 2, 0]
            if not np.isnan(geom.fromto[0]):  # `fromto` overrides the length
                start, end = geom.fromto.reshape(2, 3)
                extension = (end - start) * radius / (4 * half_length)
                geom.fromto = np.concatenate([start - extension, end + extension])
    model = spec.compile()
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
    return model


def _handle_mujoco_warning(message: str) -> None:
    """Replaces MuJoCo's handler, which writes a log file to the working directory."""
    if "settotalmass" not in message:  # a deprecation in gymnasium's own HalfCheetah model
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class EnvBatch:
    """Instances of one environment that step together and record their episodes. A finished episode loses its row."""

    def __init__(self, config: EnvConfig, size: int) -> None:
        self.envs = [make_env(config) for _ in range(size)]

    def reset(self, seeds: Sequence[int]) -> None:
        self.episode_indices = np.arange(len(seeds))  # of the running episodes, one for each row
        self.states = np.array([np.array(self.envs[i].reset(seed=seed)[0]) for i, seed in enumerate(seeds)])
        self.rewards = np.zeros(len(seeds))
        self.transitions: list[tuple[np.ndarray, ...]] = []

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Apply one action to each running episode. Return a mask of the rows that have ended."""
        next_states, rewards = np.empty(self.states.shape), np.empty(len(actions))
        terminated, truncated = np.empty((2, len(actions)), bool)
        for row, index in enumerate(self.episode_indices.tolist()):
            outputs = self.envs[index].step(actions[row].copy())  # the reward may have shape (1,)
            next_states[row], rewards[row : row + 1], terminated[row : row + 1], truncated[row] = outputs[:4]
        self.transitions.append((self.episode_indices, self.states, actions, rewards, terminated, truncated))
        done = terminated | truncated
        self.episode_indices, self.states, self.rewards = (
            self.episode_indices[~done],
            next_states[~done],
            rewards[~done],
        )
        return done

    def get_trajectories(self) -> list[Arrays]:
        indices, *columns = map(np.concatenate, zip(*self.transitions, strict=True))
        rows = np.split(indices.argsort(kind="stable"), np.bincount(indices).cumsum()[:-1])
        return [{key: column[row] for key, column in zip(TRAJECTORY_KEYS, columns, strict=True)} for row in rows]

    def close(self) -> None:
        for env in self.envs:
            env.close()


class EnvInfo(NamedTuple):
    state_dim: int
    action_low: np.ndarray
    action_high: np.ndarray
    max_episode_steps: int


def inspect_env(config: EnvConfig) -> EnvInfo:
    """Return the dimensions and limits. This takes one step, since a wrong argument may not fail before."""
    with make_env(config.select_task(config.kwargs.get("task", 0))) as env:
        action_space: Any = env.action_space
        max_episode_steps = (env.spec.max_episode_steps if env.spec else None) or 0
        if not action_space.is_bounded():
            raise UserError(f"{config.name} has unbounded actions, which a tanh output cannot cover")
        if not 0 < max_episode_steps <= MAX_EPISODE_STEPS:
            raise UserError(f"{config.name} needs --env-arg max_episode_steps=N, with N up to {MAX_EPISODE_STEPS:,}")
        try:
            state, _ = env.reset(seed=0)
            np.asarray(env.step(action_space.sample())[1]).item()
        except Exception as error:
            raise UserError(f"{config.name} cannot step with {config.kwargs}: {_format_error(error)}") from error
    return EnvInfo(len(state), action_space.low, action_space.high, max_episode_steps)


def is_repeatable(config: EnvConfig) -> bool:
    """Whether the reset seed and the actions alone determine an episode, also while a second instance runs."""
    env, other, traces = make_env(config), None, []
    with suppress(Exception):  # instances that share a physics client can fail in any way
        for _ in range(2):
            env.action_space.seed(0)
            trace = [np.array(env.reset(seed=0)[0])]
            for seed in range(1, 21):
                if other:
                    other.reset(seed=seed)
                    other.step(other.action_space.sample())
                state, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                trace.append(np.append(state, np.asarray(reward)))
                if terminated or truncated:
                    break
            traces.append(np.concatenate(trace))
            other = other or make_env(config)
    for instance in filter(None, (other, env)):
        with suppress(Exception):
            instance.close()
    return len(traces) == 2 and np.array_equal(traces[0], traces[1])
