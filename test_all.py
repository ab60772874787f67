"""Every test, in sections that mirror the source files.

D4RL_SAMPLES and PROMPT_DT_SAMPLES name directories of real data. The tests that need them are skipped without them.
"""

import ast
import collections
import copy
import errno
import functools
import graphlib
import hashlib
import http.server
import json
import math
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.utils import parameters_to_vector, prune
from torch.utils.flop_counter import FlopCounterMode

import data
import evaluate
import model
import prompt
import train
from evaluate import Policy, compare
from icdt import UserError, attention, checkpoint, device, envs, files, optim, report, retrieval, runs, stats
from icdt.checkpoint import load_checkpoint, save_checkpoint
from icdt.datasets import download, minari, registry, synthetic
from icdt.device import select_device
from icdt.envs import TRAJECTORY_KEYS, EnvConfig
from icdt.recipes import FAST, MULTITASK, PAPER, RECIPES
from model import DecisionTransformer, ModelConfig, StepBatch
from prompt import Prompt
from scripts import attention as attention_script
from scripts import bench, clone, convert, learn, mlp, reproduce, study, table

REPOSITORY_ROOT = Path(__file__).parent
ROOT_MODULES = ("model", "data", "prompt", "train", "evaluate")
HOPPER, CPU = EnvConfig("hopper"), torch.device("cpu")
SMALL_MODEL_FLAGS = ["--n-layer", "1", "--n-embd", "16", "--context", "24", "--device", "cpu"]
DONE_KEYS = ("terminals", "timeouts")
HYPOTHESIS_SETTINGS = settings(max_examples=20, deadline=None, derandomize=True, database=None)


class PointEnv(gym.Env):
    """A point that is rewarded for staying at 0. Each `fault` is a behavior that real simulators have."""

    shared_state = np.zeros(2)

    def __init__(self, fault=None, wind=0.0, state_dim=2, action_dim=1):
        self.fault, self.wind, self.rng = fault, wind, np.random.default_rng(0)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (state_dim,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (action_dim,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.rng if self.fault == "ignored seed" else self.np_random
        self.state = rng.uniform(-1, 1, self.observation_space.shape) * (self.fault != "zero first reward")
        PointEnv.shared_state = self.state
        return self.state, {}

    def step(self, action):
        previous_state = PointEnv.shared_state if self.fault == "shared state" else self.state
        PointEnv.shared_state = self.state = previous_state + 0.2 * (action[0] + self.wind)
        reward, terminated = -abs(previous_state[0]), False
        if self.fault == "sparse reward":
            reward = terminated = bool(abs(self.state[0]) < 0.15)
        return self.state, np.array([reward]) if self.fault == "array reward" else float(reward), terminated, False, {}


if "Point-v0" not in gym.registry:
    gym.register("Point-v0", PointEnv, max_episode_steps=20)
    gym.register("Generic-v0", PointEnv, max_episode_steps=1000, kwargs={"state_dim": 11, "action_dim": 3})
GENERIC = EnvConfig("Generic-v0")  # Hopper's dimensions, without a replay of recorded steps


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """No test uses the user's runs or datasets, any host but its own server, or a GPU unless it names one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "datasets"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("D4RL_MIRROR", (tmp_path / "no-mirror").as_uri())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(synthetic, "SHARD_COUNTS", dict.fromkeys(synthetic.SHARD_COUNTS, 2))
    for name, value in {"EPISODES_PER_SHARD": 3, "STEPS_PER_DATASET": 2000, "EPISODE_BATCH_SIZE": 4}.items():
        monkeypatch.setattr(synthetic, name, value)
    monkeypatch.setattr(retrieval, "MIN_INDEX_SIZE", 50)
    for module in (train, runs, reproduce, bench):
        monkeypatch.setattr(module, "select_device", lambda name, precision: select_device(name or "cpu", precision))
    torch.set_num_threads(1)
    torch.manual_seed(0)


def get_sample_directory(variable="D4RL_SAMPLES"):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a directory of real data")
    return Path(os.environ[variable])


def get_sample_path(name):
    return get_sample_directory() / f"{name}-sample.hdf5"


def read_table(path):
    with h5py.File(path) as file:
        return {key: value[:] for key, value in file.items() if isinstance(value, h5py.Dataset)}


def write_table(columns, path="data.hdf5"):
    with h5py.File(path, "w") as file:
        file.update({key: value for key, value in columns.items() if value is not None})
    return Path(path).absolute()


def load_table(columns, config=HOPPER, path="data.hdf5"):
    return data.load(write_table(columns, path), config)


def concatenate_episodes(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def split_table(columns):
    ends = np.flatnonzero(columns["terminals"] | columns["timeouts"])[:-1] + 1
    return [
        dict(zip(columns, x, strict=True)) for x in zip(*(np.split(x, ends) for x in columns.values()), strict=True)
    ]


def make_random_table(lengths=(30, 40, 25), seed=0, dims=(11, 3)):
    rng, row_count = np.random.default_rng(seed), sum(lengths)
    terminals, timeouts = np.zeros((2, row_count), bool)
    terminals[np.cumsum(lengths)[::2] - 1] = timeouts[np.cumsum(lengths)[1::2] - 1] = True
    values = (
        rng.normal(size=(row_count, dims[0])),
        rng.uniform(-1, 1, (row_count, dims[1])),
        rng.normal(1, size=row_count),
    )
    return dict(zip(TRAJECTORY_KEYS, (*(x.astype(np.float32) for x in values), terminals, timeouts), strict=True))


def record_table(env, get_action, lengths, seed=0):
    """Record episodes of at most `lengths` steps, with `next_observations`."""
    rows = []
    for index, length in enumerate(lengths):
        state = env.reset(seed=1000 * seed + index)[0]
        for t in range(length):
            action = np.asarray(get_action(state), np.float32)
            next_state, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, terminated, truncated or t == length - 1, next_state))
            state = next_state
            if terminated or truncated:
                break
    return dict(zip([*TRAJECTORY_KEYS, "next_observations"], map(np.array, zip(*rows, strict=True)), strict=True))


@functools.cache
def record_robot_table(lengths, seed, name, task):
    config, rng = EnvConfig(name).select_task(task), np.random.default_rng(seed)
    policy = synthetic.load_policy(f"{config.robot}-medium")

    def get_action(state):
        return np.tanh(rng.normal(*synthetic.compute_action_distribution(policy, state[None], np.ones(1))))[0]

    columns = record_table(envs.make_env(config), get_action, lengths, seed)
    return {key: columns[key] if key in DONE_KEYS else columns[key].astype(np.float32) for key in TRAJECTORY_KEYS}


def make_robot_table(lengths=(30, 40, 25), seed=0, name="hopper", task=None):
    return copy.deepcopy(record_robot_table(tuple(lengths), seed, name, task))


def make_point_table(episode_count=10, **kwargs):
    rng = np.random.default_rng(0)
    return record_table(
        gym.make("Point-v0", disable_env_checker=True, **kwargs), lambda _: rng.uniform(-1, 1, 1), [20] * episode_count
    )


def make_random_steps(B, T):
    return StepBatch(
        torch.randn(B, T, 1), torch.randn(B, T, 11), torch.rand(B, T, 3) * 2 - 1, torch.randint(1000, (B, T))
    )


def randomize_weights(module):
    """Make the weights large enough that every token and every layer affects the output."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.eval()


def make_run(**overrides):
    """Return an untrained Hopper run and its episodes, which are in data.hdf5."""
    episodes = load_table(make_robot_table())
    recipe = replace(
        PAPER, **{"step_count": 0, "context_length": 8, "n_layer": 2, "n_head": 2, "n_embd": 16} | overrides
    )
    dataset = checkpoint.build_dataset_metadata(episodes, registry.resolve_files("data.hdf5"))
    run = train.create_run(recipe, episodes, dataset, seed=0)
    randomize_weights(run.model)
    run.normalizer = run.normalizer._replace(return_scale=torch.tensor(20.0), state_std=torch.ones(11))
    return run, episodes


def build_test_prompt(arm, run, expert=None, length=3):
    return prompt.build_prompt(arm, prompt.PromptData(run=run, expert=expert, prompt_length=length))


def make_train_flags(*flags, steps=5):
    if not Path("data.hdf5").exists():
        write_table(make_robot_table())
    defaults = {"--env": "hopper", "--data": "data.hdf5", "--out": "run"}
    defaults = [x for flag, value in defaults.items() if flag not in flags for x in (flag, value)]
    return [*defaults, *SMALL_MODEL_FLAGS, f"--steps={steps}", *map(str, flags)]


def train_small_run(*flags, steps=5):
    return train.main(make_train_flags(*flags, steps=steps))


def load_weights(directory):
    return parameters_to_vector(load_checkpoint(Path(directory)).model.parameters())


def run_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ | variables)


def record_newest_returns_to_go(policy, rewards, state=None):
    values = []
    for reward in rewards:
        policy.act(np.zeros(11) if state is None else state, reward)
        values.append(float(policy.window.history.returns_to_go[0, -1] * policy.run.normalizer.return_scale))
    return values


class MaliciousPayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


# ---------------------------------------------------------------------------------------------------------- model


def make_reference_model(**overrides):
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    return randomize_weights(DecisionTransformerModel(DecisionTransformerConfig(state_dim=11, act_dim=3, **overrides)))


def compute_reference_actions(reference, steps):
    mask = torch.ones_like(steps.timesteps)
    return reference(steps.states, steps.actions, None, steps.returns_to_go, steps.timesteps, mask).action_preds


def test_parameter_count_is_the_papers_without_unused_heads():
    assert sum(p.numel() for p in DecisionTransformer(ModelConfig(), 11, 3).parameters()) == 727_695 - 1_676


@pytest.mark.parametrize(("n_head", "query_slice"), [(1, None), (4, model.STATE_TOKENS)])
def test_outputs_and_gradients_match_transformers(n_head, query_slice):
    reference, steps = make_reference_model(n_head=n_head), make_random_steps(2, 50)
    transformer, _ = convert.build_model(reference.state_dict(), 50, n_head)
    expected, actual = compute_reference_actions(reference, steps), transformer(steps, query_slice)
    assert (expected - actual).abs().max() < 1e-5 < actual.std()
    (expected.square().mean() + actual.square().mean()).backward()
    gradients = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None and "wpe" not in name}
    for name, parameter in transformer.named_parameters():
        torch.testing.assert_close(parameter.grad, convert.rename_weights(gradients)[name], atol=1e-5, rtol=1e-3)


@HYPOTHESIS_SETTINGS
@for_all(st.integers(0, 7))
def test_action_depends_on_its_state_and_on_no_later_token(t):
    transformer = randomize_weights(DecisionTransformer(ModelConfig(n_embd=16), 11, 3))
    steps, other_steps = make_random_steps(2, 8), make_random_steps(2, 8)
    expected = transformer(steps)
    for x, other, start in zip(steps, other_steps, (t + 1, t + 1, t, t + 1), strict=True):
        x[:, start:] = other[:, start:]
    assert torch.equal(transformer(steps)[:, : t + 1], expected[:, : t + 1])
    steps.states[:, t] += 1
    assert not torch.allclose(transformer(steps)[:, t], expected[:, t])


def test_bf16_agrees_with_fp32_and_distinguishes_close_returns():
    transformer, steps, outputs = DecisionTransformer(ModelConfig(), 11, 3).eval(), make_random_steps(2, 20), []
    for transformer.compute_dtype in (torch.float32, torch.bfloat16):
        actions = transformer(steps)
        outputs.append(
            (actions, parameters_to_vector(torch.autograd.grad(actions.square().mean(), [*transformer.parameters()])))
        )
    (expected, expected_gradient), (actual, gradient) = outputs
    assert actual.dtype == torch.float32 and 0 < (expected - actual).abs().max() < 0.03
    assert torch.cosine_similarity(expected_gradient, gradient, 0) > 0.999
    tokens = [transformer.embed_steps(steps._replace(returns_to_go=torch.full((2, 20, 1), x))) for x in (3.595, 3.6)]
    assert not torch.equal(*tokens)


def test_dropout_is_independent_and_keeps_the_mean():
    x = torch.ones(1001, 999, requires_grad=True)
    y = model.dropout(x, 0.1, training=True)
    dropped = (y == 0).flatten().float()
    assert dropped.mean() == pytest.approx(0.1, abs=0.001) and y.mean().item() == pytest.approx(1, abs=0.002)
    assert all((dropped[lag:] * dropped[:-lag]).mean() == pytest.approx(0.01, abs=0.0005) for lag in range(1, 5))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    transformer, steps = make_run()[0].model, make_random_steps(1, 8)
    assert torch.equal(transformer(steps), transformer(steps))
    assert not torch.equal(transformer.train()(steps), transformer(steps))


# ----------------------------------------------------------------------------------------------------------- data

SAMPLE_STATISTICS = {  # steps, episodes, mean return, and the first row and reward of the best segment
    "halfcheetah_expert": (8982, 9, 10610.8, 2402, 258.37),
    "halfcheetah_medium": (8982, 9, 4865.8, 7104, 142.57),
    "halfcheetah_medium_replay": (9980, 10, 2988.3, 1914, 122.40),
    "hopper_expert": (9803, 10, 3550.1, 8782, 119.60),
    "hopper_medium": (9013, 21, 1327.4, 307, 106.49),
    "hopper_medium_replay": (8491, 50, 444.9, 8085, 108.21),
    "walker2d_expert": (9984, 10, 4911.3, 3323, 116.26),
    "walker2d_medium": (8761, 11, 2605.7, 4655, 124.92),
    "walker2d_medium_replay": (10394, 40, 643.4, 6722, 117.90),
}


@pytest.mark.parametrize("name", SAMPLE_STATISTICS)
def test_real_samples_have_their_known_statistics(name):
    episodes = data.load(get_sample_path(name), name)
    returns, reward = episodes.episode_returns, prompt.cut(episodes).provenance["reward"]
    actual = len(episodes), len(returns), round(float(returns.mean()), 1), prompt.find_best_segment(episodes, 20)
    assert (*actual, round(reward, 2)) == SAMPLE_STATISTICS[name] and not episodes.has_delayed_rewards


def test_returns_to_go_include_the_current_reward_in_training_and_rollouts():
    assert load_table(make_random_table([5]) | {"rewards": [1, 2, 3, 4, 5]}, GENERIC).returns_to_go.tolist() == [
        15,
        14,
        12,
        9,
        5,
    ]
    policy = Policy(make_run()[0], target=15)
    assert record_newest_returns_to_go(policy, (99, 1, 2, 3, 4)) == pytest.approx([15, 14, 12, 9, 5])


@HYPOTHESIS_SETTINGS
@for_all(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(0, 5), st.integers(1, 9))
def test_windows_stay_inside_their_episodes(lengths, tail_length, context_length):
    row_count = sum(lengths)
    columns = {key: x[: row_count + tail_length] for key, x in make_random_table([*lengths, tail_length + 1]).items()}
    episodes = load_table(columns, GENERIC)
    assert episodes.episode_lengths.tolist() == lengths and episodes.files[0].dropped_row_count == tail_length
    normalizer = data.Normalizer.fit(episodes)
    steps, mask = data.gather_windows(episodes, normalizer, torch.arange(row_count), context_length)
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        for row in range(end - length, end):
            count = min(context_length, end - row)
            assert mask[row].tolist() == [True] * count + [False] * (context_length - count)
            assert steps.timesteps[row, :count].tolist() == [row - end + length + t for t in range(count)]
            assert np.array_equal(steps.actions[row, :count], columns["actions"][row : row + count])
            return_to_go = float(steps.returns_to_go[row, 0] * normalizer.return_scale)
            assert return_to_go == pytest.approx(columns["rewards"][row:end].sum(), abs=1e-4)


def draw_batch(episodes, recipe, batch_size):
    return data.get_batch(episodes, data.Normalizer.fit(episodes), recipe, batch_size)


def test_paper_recipe_samples_window_starts_uniformly():
    episodes = load_table(make_random_table([10, 30]), GENERIC)
    steps, _ = draw_batch(episodes, replace(PAPER, context_length=2), 40_000)
    assert steps.timesteps[:, 0].bincount().tolist() == pytest.approx([2000] * 10 + [1000] * 20, rel=0.12)
    assert draw_batch(episodes, replace(PAPER, context_length=2048), 64)[1].shape == (64, 30)


def test_variable_length_windows_keep_the_step_count_and_oversample_episode_starts():
    episodes = load_table(make_random_table([200, 200]), GENERIC)
    batches = [draw_batch(episodes, FAST, 100)[0].timesteps for _ in range(40)]
    assert {tuple(x.shape) for x in batches} == {(5000 // round(50 * x), round(50 * x)) for x in data.WINDOW_FRACTIONS}
    assert torch.cat([x[:, 0] == 0 for x in batches if x.size(1) == 50]).float().mean() > 0.08


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_task_keeps_its_fraction_of_windows_whatever_its_returns(recipe, monkeypatch):
    monkeypatch.setattr(data, "RANK_SAMPLING_MIN_STEPS", 1)
    paths = []
    for index, reward in enumerate([1, 1, 1, -5]):
        columns = {"rewards": np.full(200, reward), "actions": np.full((200, 3), index / 4)}
        paths.append(write_table(make_random_table([50] * 4, index) | columns, f"{index}.hdf5"))
    episodes = data.load(paths, GENERIC)
    actions = draw_batch(episodes, replace(RECIPES[recipe], context_length=1, prompt_length=0), 8000)[0].actions
    assert (4 * actions[:, 0, 0]).round().long().bincount().tolist() == pytest.approx([2000] * 4, rel=0.1)


@HYPOTHESIS_SETTINGS
@for_all(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=3), min_size=1, max_size=4))
def test_training_prompt_comes_from_the_task_of_its_window(tasks):
    tables = (make_random_table(x, i) | {"actions": np.full((sum(x), 3), i / 8)} for i, x in enumerate(tasks))
    episodes = data.load([write_table(columns, f"{i}.hdf5") for i, columns in enumerate(tables)], GENERIC)
    normalizer, prompt_lengths = data.Normalizer.fit(episodes), set()
    torch.manual_seed(0)
    for _ in range(30):
        steps, mask = data.get_batch(episodes, normalizer, MULTITASK, 4)
        assert (steps.actions == steps.actions[:, :1]).all() and mask.any(1).all()
        prompt_lengths.add(int(mask[0].int().argmax()))
    assert 20 in prompt_lengths and min(prompt_lengths) < 20


def test_augmented_steps_leave_the_data_and_keep_its_feedback():
    columns = make_random_table([300])
    episodes = load_table(columns | {"actions": 0.05 * columns["observations"][:, :3]}, GENERIC)
    normalizer, starts = data.Normalizer.fit(episodes), torch.arange(0, 290, 10)
    original, _ = data.gather_windows(episodes, normalizer, starts, 10)
    augmented = data.augment_steps(episodes, normalizer, starts, original, 1e-6)
    states = augmented.states * normalizer.state_std + normalizer.state_mean
    assert torch.allclose(augmented.actions, 0.05 * states[..., :3], atol=1e-4)
    assert (augmented.states - original.states).std() > 0.3
    timesteps = draw_batch(episodes, replace(MULTITASK, context_length=10, prompt_length=0, augmentation_std=0), 6000)[
        0
    ].timesteps[:, 0]
    assert (timesteps < 30).float().mean() > 0.3 and timesteps.min() == 0 and timesteps.max() > 250


@pytest.mark.parametrize("expert_fraction", [1, 0.5, 0.1])
def test_default_target_is_an_expert_return_from_a_typical_initial_state(expert_fraction):
    rng = np.random.default_rng(0)
    columns = make_random_table([2] * 400, dims=(2, 1))
    columns["observations"] = rng.uniform(-1, 1, (800, 2))
    returns = -300 * np.abs(columns["observations"][::2, 0]) - 1000 * (rng.random(400) > expert_fraction)
    target = data.compute_target_return(load_table(columns | {"rewards": returns.repeat(2) / 2}, "Point-v0"))
    assert returns.max() > -10 and -200 < target < -50  # the experts' mean is -150


def test_default_target_ignores_fragments_and_row_order():
    columns = make_random_table([20, 20, 3], dims=(2, 1)) | {"rewards": [-2] * 20 + [-1] * 23}
    columns |= {"terminals": np.zeros(43), "timeouts": columns["terminals"] | columns["timeouts"]}
    assert data.compute_target_return(load_table(columns, "Point-v0")) == -20
    columns = make_random_table([2] * 200, dims=(2, 1)) | {"rewards": [1] * 300 + [5] * 100}
    columns["observations"][::2] = 0
    assert data.compute_target_return(load_table(columns, "Point-v0")) == 10
    episodes = load_table(make_robot_table(name="halfcheetah"), "halfcheetah")
    expert = replace(episodes, episode_returns=torch.tensor([11252]))
    assert [data.compute_target_return(x) for x in (episodes, expert)] == [6000, 12000]


def test_padding_changes_neither_loss_nor_predictions():
    run, episodes = make_run()
    steps, mask = data.gather_windows(episodes, run.normalizer, torch.tensor([27, 0, 69]), 8)
    pairs = zip(steps, make_random_steps(3, 8), strict=True)
    corrupted = StepBatch(*(torch.where(mask.view(3, 8, *[1] * (x.ndim - 2)), x, y) for x, y in pairs))
    expected, actual = run.model(steps), run.model(corrupted)
    assert mask.sum() == 12 and torch.equal(expected[mask], actual[mask])
    loss = train.compute_action_loss(actual, corrupted, mask)
    assert loss.item() == pytest.approx((expected - steps.actions)[mask].square().mean().item())


def test_normalizer_has_the_official_statistics_and_keeps_a_constant_column_small():
    columns = make_random_table()
    columns["observations"][:, 4] = 0.3
    normalizer = data.Normalizer.fit(load_table(columns, GENERIC))
    assert normalizer.state_std[:4].tolist() == pytest.approx(columns["observations"].std(0)[:4] + 1e-6, rel=1e-5)
    assert normalizer.state_mean.tolist() == pytest.approx(columns["observations"].mean(0), abs=1e-6)
    assert normalizer.normalize_states(torch.full((11,), 0.4))[4].item() == pytest.approx(0.1)
    assert (normalizer.return_scale, data.Normalizer.fit(load_table(make_robot_table())).return_scale) == (10, 1000)


# -------------------------------------------------------------------------------------------------------- formats


def assert_equal_episodes(actual, expected):
    for name in ("states", "actions", "returns_to_go", "timesteps", "remaining_steps", "episode_returns"):
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name


def write_pickle(*objects, path="data.pkl", protocol=4):
    Path(path).write_bytes(b"".join(pickle.dumps(x, protocol) for x in objects))
    return path


EQUIVALENT_VARIANTS = {
    "columns": lambda t: {key: t[key][:, None] for key in ("rewards", *DONE_KEYS)},
    "float flags": lambda t: {key: t[key].astype(float) for key in DONE_KEYS},
    "integer flags": lambda t: {key: t[key].astype(np.uint8) for key in DONE_KEYS},
    "float64": lambda t: {key: t[key].astype(">f8") for key in ("observations", "actions", "rewards")},
    "extra keys": lambda t: {"metadata/algorithm": b"SAC", "infos/qpos": t["actions"], "dones": t["terminals"]},
    "both flags": lambda t: {"timeouts": t["terminals"] | t["timeouts"]},
    "tail": lambda t: {key: np.concatenate([value, value[:7]]) for key, value in t.items()},
    "dones": lambda t: dict.fromkeys(DONE_KEYS) | {"dones": t["terminals"] | t["timeouts"]},
    "terminations": lambda t: dict.fromkeys(DONE_KEYS) | {"terminations": t["terminals"], "truncations": t["timeouts"]},
    "terminals only": lambda t: {"terminals": t["terminals"] | t["timeouts"], "timeouts": None},
}


@pytest.mark.parametrize("variant", EQUIVALENT_VARIANTS)
def test_hdf5_variant_equals_the_clean_file(variant):
    columns = make_random_table()
    actual = load_table(columns | EQUIVALENT_VARIANTS[variant](columns), GENERIC, "mes données é.hdf5")
    assert_equal_episodes(actual, load_table(columns, GENERIC))


PICKLE_VARIANTS = {
    "episodes": lambda t, e: [e],
    "no flags": lambda t, e: [[{key: x[key] for key in TRAJECTORY_KEYS[:3]} for x in e]],
    "one flat dict": lambda t, e: [t],
    "flat dict in a list": lambda t, e: [[t]],
    "several dumps": lambda t, e: [e[:2], e[2:]],
    "one dump per episode": lambda t, e: e,
    "lists": lambda t, e: [[{key: value.tolist() for key, value in x.items()} for x in e]],
    "lists of arrays": lambda t, e: [[collections.defaultdict(list, {k: list(v) for k, v in x.items()}) for x in e]],
    "OrderedDict": lambda t, e: [list(map(collections.OrderedDict, e))],
    "memory layouts": lambda t, e: [[x | {"actions": np.asfortranarray(x["actions"]).astype(">f8")} for x in e]],
    "unused arrays": lambda t, e: [
        [x | {"a": np.zeros(0), "b": np.zeros((2, 3, 4, 5)).transpose(0, 2, 3, 1)} for x in e]
    ],
}


@pytest.mark.parametrize("variant", PICKLE_VARIANTS)
def test_pickle_variant_equals_the_hdf5_file(variant):
    columns = make_random_table()
    for protocol in (2, 3, 4, 5):
        path = write_pickle(*PICKLE_VARIANTS[variant](columns, split_table(columns)), protocol=protocol)
        assert_equal_episodes(data.load(path, GENERIC), load_table(columns, GENERIC))


def test_npz_file_equals_the_hdf5_file():
    np.savez_compressed("data.npz", **make_random_table(), infos=np.array([MaliciousPayload()]))
    assert_equal_episodes(data.load("data.npz", GENERIC), load_table(make_random_table(), GENERIC))
    np.savez("data.npz", **make_random_table() | {"rewards": np.array([MaliciousPayload()])})
    with pytest.raises(UserError, match="not rectangular and numeric"):
        data.load("data.npz", GENERIC)
    assert not Path("executed").exists()


def inject_value(columns, key, value):
    array = columns[key].astype(float)
    array[17] = value
    return {key: array}


MALFORMED_VARIANTS = {
    "'observations' is NaN or infinite in row 17": lambda t: inject_value(t, "observations", np.nan),
    "'rewards' is NaN or infinite in row 17": lambda t: inject_value(t, "rewards", -np.inf),
    "'actions' is NaN or infinite in row 17": lambda t: inject_value(t, "actions", 1e300),
    "'terminals' is neither 0 nor 1 in row 17": lambda t: inject_value(t, "terminals", np.nan),
    "'rewards' has 94 rows": lambda t: {"rewards": t["rewards"][1:]},
    "'rewards' has shape": lambda t: {"rewards": t["actions"]},
    "'rewards' is not a flat array": lambda t: {"rewards": b"text"},
    "no key 'actions': found acts, observations.*expected observations, actions": lambda t: {
        "actions": None,
        "acts": t["actions"],
    },
    "no complete episode": lambda t: {key: np.zeros(95) for key in DONE_KEYS},
    "no row has a terminal": lambda t: {key: value[:0] for key, value in t.items()},
    "1,020 steps from row 5.*'timeouts'": lambda t: make_random_table([5, 1000, 20]) | {"timeouts": None},
    "17 observation and 6 action": lambda t: make_random_table(dims=(17, 6)),
    "outside the simulator's bounds": lambda t: {"actions": 4 * t["actions"]},
    "never change": lambda t: {"observations": t["observations"][:3].repeat([30, 40, 25], axis=0)},
    "not in time order": lambda t: {"next_observations": np.roll(t["observations"], -4, axis=0)},
}


@pytest.mark.parametrize("message", MALFORMED_VARIANTS)
def test_malformed_table_is_refused_with_its_cause(message):
    with pytest.raises(UserError, match=f"data.hdf5.*{message}"):
        load_table(make_random_table() | MALFORMED_VARIANTS[message](make_random_table()), GENERIC)


def test_damaged_or_oversized_file_is_refused():
    path = write_table(make_random_table())
    contents = {"truncated": path.read_bytes()[:3000], "HTML page": b"<!doctype html><HTML>", "not an HDF5": b""}
    contents["damaged"] = pickle.dumps([make_random_table()])[:-50]
    contents["limit of 100,000,000"] = pickle.dumps([dict.fromkeys(TRAJECTORY_KEYS, [[0] * 50_000] * 50_000)])
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"data.hdf5.*{message}"):
            data.load(path, GENERIC)
    with h5py.File(path, "w") as file:
        for key, value in make_random_table().items():
            file.create_dataset(key, (10**12, *value.shape[1:]), value.dtype, chunks=True)
    with pytest.raises(UserError, match="exceeds the limit"):
        data.load(path, GENERIC)


def test_malicious_or_unsupported_pickle_is_refused_without_being_called_damaged():
    payloads = [{"observations": MaliciousPayload()}], [{"actions": np.array([MaliciousPayload()])}]
    for content in (*payloads, {"a": 1}, [], [{}], 3, [dict.fromkeys(TRAJECTORY_KEYS, ([1], [1, 2]))]):
        with pytest.raises(UserError, match=r"data\.pkl (?!is damaged)"):
            data.load(write_pickle(content), GENERIC)
    assert not Path("executed").exists()


def test_locked_file_or_missing_plug_in_is_not_called_damaged():
    path = write_table(make_random_table())
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(UserError, match="open for writing"):
            data.load(path, GENERIC)
        writer.communicate(b"\n")
    with h5py.File(path, "a") as file:
        del file["rewards"]
        rewards = file.create_dataset(
            "rewards", (95,), "f4", chunks=(95,), compression=32001, allow_unknown_filter=True
        )
        rewards.id.write_direct_chunk((0,), b"blosc")
    with pytest.raises(UserError, match=r"compression plug-in.*32001"):
        data.load(path, GENERIC)


@pytest.mark.parametrize("key", ["terminals", "dones"])
def test_next_observations_replace_missing_timeouts(key):
    columns = make_random_table([30, 40, 25, 12])
    next_observations = np.roll(columns["observations"], -1, axis=0) + columns["timeouts"][:, None]
    columns |= dict.fromkeys(DONE_KEYS) | {key: columns["terminals"], "next_observations": next_observations}
    assert load_table(columns, GENERIC).episode_lengths.tolist() == [30, 40, 25, 12]


def test_several_files_are_tasks_with_one_normalizer():
    paths = [write_table(make_robot_table(), "a.hdf5"), Path(write_pickle(split_table(make_robot_table([7, 9], 1))))]
    run, episodes = train_small_run("--data", paths[0], "--data", paths[1]), data.load([*paths, paths[0]], HOPPER)
    assert [file["sha256"] for file in run.dataset["files"]] == [
        hashlib.sha256(x.read_bytes()).hexdigest() for x in paths
    ]
    assert episodes.task_ids.bincount().tolist() == [95, 16]
    assert torch.allclose(run.normalizer.state_mean, episodes.states.mean(0), atol=1e-6)
    with pytest.raises(UserError, match=r"c\.hdf5 has 17 observation"):
        data.load([paths[0], write_table(make_random_table(dims=(17, 6)), "c.hdf5")], HOPPER)


def test_listed_episode_may_exceed_the_episode_limit():
    path = write_pickle(split_table(make_random_table([50, 8], dims=(2, 1))))
    train_small_run("--env", "Point-v0", "--data", path)
    assert compare("run", ["own"], episodes=1)["arms"]["own"]["lengths"] == [20]


def create_minari_dataset(env_id, dataset_id, **kwargs):
    from minari import create_dataset_from_buffers, data_collector

    env, buffers = gym.make(env_id, **kwargs), []
    env.action_space.seed(len(dataset_id))
    for x in split_table(record_table(env, lambda _: env.action_space.sample(), [100] * 12)):
        observations = np.vstack([x["observations"], x["next_observations"][-1:]])
        steps = {
            "actions": x["actions"],
            "rewards": x["rewards"],
            "terminations": x["terminals"],
            "truncations": x["timeouts"],
        }
        buffers.append(data_collector.EpisodeBuffer(observations=observations, **steps))
    return create_dataset_from_buffers(dataset_id, buffers, env, ref_min_score=-500.0, ref_max_score=500.0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("env_id", "kwargs", "bound"), [("Pendulum-v1", {"g": 5.0}, 2), ("Ant-v5", {}, 1)])
def test_minari_dataset_trains_and_evaluates_in_its_own_simulator(env_id, kwargs, bound):
    dataset = create_minari_dataset(env_id, "own/random-v0", max_episode_steps=30, **kwargs)
    create_minari_dataset(env_id, "own/other-v0", max_episode_steps=25, **kwargs)
    directory = "minari/own/random-v0"
    assert registry.resolve_dataset(env_id, {}, [directory])[0].max_steps == 30
    for spec in ("own/random-v0", directory, f"{directory}/data/main_data.hdf5"):
        config, sources = registry.resolve_dataset(None, {}, [spec])
        episodes = data.load(sources, config)
        assert (config.name, config.max_steps, config.kwargs) == (env_id, 30, kwargs)
        assert np.allclose(episodes.states, np.concatenate([episode.observations[:-1] for episode in dataset]))
        assert np.allclose(episodes.episode_returns, [episode.rewards.sum() for episode in dataset])
    run = train.main(["--data", "own/random-v0", *SMALL_MODEL_FLAGS, "--steps", "3"])
    arms = evaluate.main(["--icl", "--expert", "own/other-v0", "--episodes", "2"])["arms"]
    assert run.name == "own-random-v0-seed0" and max(arms["paper"]["lengths"]) == 30
    assert arms["none"]["score"] == pytest.approx((arms["none"]["mean"] + 500) / 10)
    assert run.normalizer.denormalize_actions(torch.tensor(-0.5))[0] == -bound / 2
    assert run.normalizer.normalize_actions(torch.tensor(bound))[0] == 1


def read_minari_metadata(spec, env=None, **metadata):
    Path("metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec), **metadata}))
    return minari.read_env_config(Path("main_data.hdf5"), env and envs.parse_env_name(env))


def test_minari_metadata_never_runs_code():
    assert (
        envs.inspect_env(read_minari_metadata({"id": "Pendulum-v1", "entry_point": "this:s"})).max_episode_steps == 200
    )
    with pytest.raises(UserError, match="add --env this:Env-v0"):
        envs.make_env(read_minari_metadata({"id": "this:Env-v0"}))
    with pytest.raises(UserError, match="never loaded"):
        read_minari_metadata({"id": "Ant-v5", "kwargs": {"xml_file": "./own.xml"}})
    with pytest.raises(UserError, match="never run"):
        read_minari_metadata({"id": "Ant-v5", "additional_wrappers": [{"name": "W", "entry_point": "this:s"}]})
    assert "this" not in sys.modules


def test_minari_metadata_is_read_as_published():
    spec = {"id": "Hopper-v5", "kwargs": {"reset_noise_scale": 0.1}, "additional_wrappers": [{"name": "Monitor"}]}
    config = read_minari_metadata(spec, requirements=["mujoco==3.2.3"], dataset_id="mujoco/hopper/medium-v0")
    assert config.old_margins and config.normalize_return(1000) is None
    assert minari.get_dataset_name(Path("main_data.hdf5")) == "mujoco-hopper-medium-v0"
    assert all(
        read_minari_metadata(spec, env, requirements=["mujoco==3.2.3"]) == config for env in ("hopper", "Hopper-v5")
    )
    for requirement, expected in [("mujoco>=3.1.0,<3.2.0", True), ("mujoco>=3.10", False), ("mujoco-py==2.1", False)]:
        assert read_minari_metadata(spec, requirements=[requirement]).old_margins == expected
    assert read_minari_metadata(spec, eval_env_spec=json.dumps({"id": "Hopper-v4"})).name == "Hopper-v4"


# ----------------------------------------------------------------------------------------------------- validation


def add_noise(array, scale):
    return array + scale * np.random.default_rng(0).normal(size=array.shape)


def delay_rewards(columns):
    return np.concatenate([np.append(0 * x["rewards"][1:], x["rewards"].sum()) for x in split_table(columns)])


def insert_reset_rows(columns):
    starts = np.flatnonzero(columns["terminals"] | columns["timeouts"])[:-1] + 1
    observations = np.insert(columns["observations"], starts, columns["observations"][starts - 1], axis=0)
    return {key: np.insert(value, starts, 0, axis=0) for key, value in columns.items()} | {"observations": observations}


VALID_ROBOT_VARIANTS = {
    "float16": lambda t: {key: t[key].astype(np.float16) for key in TRAJECTORY_KEYS[:3]},
    "action noise": lambda t: {"actions": add_noise(t["actions"], 0.1)},
    "sensor noise": lambda t: {"observations": add_noise(t["observations"], 0.05 * t["observations"].std(0))},
    "delayed rewards": lambda t: {"rewards": delay_rewards(t)},
    "zero rewards": lambda t: {"rewards": 0 * t["rewards"]},
}
INVALID_ROBOT_VARIANTS = {
    "observations one row late": lambda t: {"observations": np.roll(t["observations"], -1, axis=0)},
    "actions one row early": lambda t: {"actions": np.roll(t["actions"], -1, axis=0)},
    "actions halved": lambda t: {"actions": t["actions"] / 2},
    "standardized": lambda t: {
        "observations": (t["observations"] - t["observations"].mean(0)) / t["observations"].std(0)
    },
    "interleaved": lambda t: {key: t[key][np.arange(len(t[key]) // 4 * 4).reshape(4, -1).T.ravel()] for key in t},
    "rewards times 10": lambda t: {"rewards": 10 * t["rewards"]},
    "delayed rewards over 10": lambda t: {"rewards": delay_rewards(t) / 10},
    "reset rows": insert_reset_rows,
    "terminals stay set": lambda t: {
        "terminals": np.convolve(t["terminals"] | t["timeouts"], np.ones(60))[: len(t["rewards"])] > 0
    },
}


@pytest.mark.parametrize("name", [*envs.ROBOTS, *SAMPLE_STATISTICS])
def test_replay_accepts_noisy_robot_data_and_refuses_wrong_data(name):
    columns = make_robot_table([400] * 4, name=name) if name in envs.ROBOTS else read_table(get_sample_path(name))
    columns, robot = {key: columns[key] for key in TRAJECTORY_KEYS}, envs.parse_env_name(name).name
    for variant, modify in VALID_ROBOT_VARIANTS.items():
        episodes = load_table(columns | modify(columns), robot)
        assert len(episodes) == len(columns["rewards"]) and episodes.has_delayed_rewards == ("rewards" in variant)
    assert len(load_table(columns, envs.ROBOTS[robot].env_id)) == len(columns["rewards"])  # stock physics
    for variant, modify in INVALID_ROBOT_VARIANTS.items():
        if variant == "reset rows" and name.startswith("halfcheetah_"):  # these samples lack each episode's first step
            continue
        with pytest.raises(UserError, match=r"data\.hdf5"):
            load_table(columns | modify(columns), robot)
            pytest.fail(f"{variant} was accepted")
    with pytest.raises(UserError, match="another robot"):
        load_table(columns, "halfcheetah" if robot == "walker2d" else "walker2d")


@pytest.mark.parametrize("name", SAMPLE_STATISTICS)
def test_any_slice_of_a_real_file_is_accepted(name):
    columns, rng = read_table(get_sample_path(name)), np.random.default_rng(0)
    for size in (3, 50, 700, 4000):
        start = rng.integers(len(columns["rewards"]) - size)
        part = {key: value[start : start + size].copy() for key, value in columns.items()}
        part["timeouts"][[0, 1, -1]] = True  # one-step fragments
        assert len(load_table(part, name)) == size


def test_unflagged_resets_are_refused_unless_isolated():
    columns = make_robot_table([60] * 14)
    with pytest.raises(UserError, match="reset after row 59 "):
        load_table(columns | {"timeouts": None, "terminals": np.arange(840) == 839})
    columns["timeouts"][119] = False
    assert load_table(columns).episode_lengths.tolist() == [60] * 14


def test_family_file_with_another_goal_is_refused():
    columns = make_robot_table([40], name="cheetah-vel", task=7)
    assert len(load_table(columns, "cheetah-vel", "task_7.hdf5")) == 40
    for task in (8, 32):
        with pytest.raises(UserError, match="task index in the file name"):
            load_table(columns, "cheetah-vel", f"task_{task}.hdf5")


def test_file_with_a_d4rl_hash_is_not_replayed(monkeypatch):
    path = write_table(make_random_table())
    with pytest.raises(UserError, match="does not replay"):
        data.load(path, HOPPER)
    monkeypatch.setitem(download.D4RL_CHECKSUMS, "hopper-medium", (0, files.compute_sha256(path)))
    assert len(data.load(path, HOPPER)) == 95


def test_unusual_but_valid_data_of_other_simulators_is_accepted():
    env = gym.make("Point-v0", fault="sparse reward")
    successes = load_table(
        record_table(env, lambda x: np.clip(-5 * x[:1], -1, 1), [20] * 100),
        EnvConfig("Point-v0", {"fault": "sparse reward"}),
    )
    assert (successes.episode_lengths == 1).sum() > 20 and not successes.has_delayed_rewards
    columns = {key: value[5:] for key, value in make_point_table(fault="zero first reward").items()}
    assert load_table(columns, "Point-v0").episode_lengths.tolist() == [15] + [20] * 9
    train_small_run("--env", "Point-v0")
    distant = write_table(
        columns | {key: 1000 * columns[key] for key in ("observations", "next_observations")}, "expert.hdf5"
    )
    assert len(Policy.load("run", "paper", distant, prompt_len=5).prompt_source.states) == 5
    assert train.main(["--init", "run", "--data", str(distant), "--steps=1"]).step == 1


def test_standardized_observations_outside_the_bounds_are_refused():
    columns = record_table(gym.make("Pendulum-v1"), lambda _: [0.5], [5] * 30)
    assert len(load_table(columns, "Pendulum-v1")) == 150
    with pytest.raises(UserError, match="observation bounds"):
        load_table(
            columns
            | {"observations": columns["observations"] / columns["observations"].std(0), "next_observations": None},
            "Pendulum-v1",
        )


# ----------------------------------------------------------------------------------------------------------- envs


def replay_step(env, state, action):
    env.reset(seed=0)
    env.unwrapped.set_state(*np.split(np.r_[0, state], 2))
    return env.step(action)[:2]


@pytest.mark.parametrize("name", SAMPLE_STATISTICS)
def test_simulator_replays_real_d4rl_steps(name):
    columns, env, errors, terminal_errors = read_table(get_sample_path(name)), envs.make_env(name), [], []
    states, actions, rewards, terminals, timeouts = (columns[key] for key in TRAJECTORY_KEYS)
    is_clipped = (np.abs(states) >= 10).any(1) & ("halfcheetah" not in name)
    for row in np.flatnonzero(~is_clipped & ((np.arange(len(states)) % 10 == 0) | terminals)):
        state, reward = replay_step(env, states[row], actions[row])
        if terminals[row]:
            terminal_errors.append(abs(reward - rewards[row]))
        elif not timeouts[row]:
            errors.append((np.abs(state - states[row + 1]).max(), abs(reward - rewards[row])))
    assert len(errors) > 200 and np.percentile(errors, 95, axis=0).max() < 1e-5
    assert not terminal_errors or np.median(terminal_errors) < 1e-4


def test_family_replays_real_prompt_dt_steps():
    errors = []
    for task in (0, 7, 23, 39):
        episodes = data.load(
            get_sample_directory("PROMPT_DT_SAMPLES") / f"cheetah_vel-{task}-prompt-expert.pkl", "cheetah-vel"
        )
        env, states = envs.make_env("cheetah-vel", task=task), episodes.states.numpy()
        assert states.shape == (1000, 17) and not episodes.terminated.any()
        for row in range(0, 1000, 5):
            state, reward = replay_step(env, states[row], episodes.actions[row].numpy())
            errors.append((np.abs(state - states[row + 1]).max(), abs(reward - float(episodes.rewards[row]))))
    assert np.percentile(errors, 95, axis=0).max() < 1e-5


def test_robots_have_d4rl_masses_and_print_nothing(capfd, recwarn):
    envs._build_cylinder_model.cache_clear()
    masses = {robot: envs.make_env(robot).unwrapped.model.body_mass for robot in envs.ROBOTS}
    assert masses["hopper"][1:] == pytest.approx([3.5343, 3.9270, 2.7143, 5.0894], abs=1e-4)
    assert (masses["walker2d"].sum(), masses["halfcheetah"].sum()) == pytest.approx((22.698, 14), abs=1e-3)
    assert envs.make_env("Hopper-v5").unwrapped.model.body_mass[1] == pytest.approx(3.665, abs=1e-3)
    assert capfd.readouterr() == ("", "") and not recwarn.list and not list(Path().iterdir())
    assert HOPPER.normalize_return(2023.2) == pytest.approx(62.8, abs=0.05)
    with pytest.raises(UserError, match="flat continuous"):
        envs.make_env("CartPole-v1")


def test_xml_file_with_an_include_gets_d4rl_masses():
    shutil.copy(envs.make_env("hopper").unwrapped.fullpath, "robot.xml")
    Path("scene.xml").write_text('<mujoco><include file="robot.xml"/></mujoco>')
    assert envs.make_env("hopper", xml_file="./scene.xml").unwrapped.model.body_mass[1] == pytest.approx(
        3.5343, abs=1e-4
    )


def test_env_names_select_the_right_simulator():
    assert (
        envs.parse_env_name("Hopper-v2")
        == envs.parse_env_name("hopper_medium-sim")
        == HOPPER
        != envs.parse_env_name("Hopper-v5")
    )
    Path("hopper_sim_wind.py").write_text("import gymnasium\ngymnasium.register('hopper-sim-v0', 'test_all:PointEnv')")
    for name in ("hopper_sim_wind:hopper-sim-v0", "hopper-sim-v0"):
        assert envs.parse_env_name(name) == EnvConfig(name)


def test_family_rewards_are_prompt_dts():
    def take_step(name, task):
        env = envs.make_env(name, task=task)
        env.reset(seed=0)
        _, reward, _, _, info = env.step(np.full(6, 0.5))
        return reward + 0.05 * 1.5, info["x_velocity"], env.spec.max_episode_steps

    reward, velocity, limit = take_step("cheetah-dir", 0)
    actual = reward, take_step("cheetah-dir", 1)[0], take_step("cheetah-vel", 7)[0], limit
    assert actual == pytest.approx((velocity, -velocity, -abs(velocity - 0.6), 200))
    assert [family.evaluation_tasks for family in envs.FAMILIES.values()] == [[2, 7, 15, 23, 26], [0, 1]]
    for name in ("cheetah_vel-40-expert.pkl", "cheetah_dir-1-expert.pkl", "expert.pkl"):
        with pytest.raises(UserError, match=name):
            registry.parse_task_index(Path(name), "cheetah-vel")


@pytest.mark.parametrize("fault", [None, "array reward", "shared state", "ignored seed"])
def test_returns_are_right_and_labelled_for_each_kind_of_simulator(fault, monkeypatch):
    train_small_run("--env", "Point-v0", "--data", write_table(make_point_table(), "point.hdf5"), "--precision=fp32")
    options = {"episodes": 12, "precision": "fp32"}
    expected = compare("run", **options)["arms"]["none"]["returns"]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    result = compare("run", {"duplicate": "none"}, env_args={"fault": fault}, **options)
    returns, is_paired = result["arms"]["none"]["returns"], fault in (None, "array reward")
    assert result["paired"] == is_paired == ("unpaired" not in str(result))
    assert len(set(returns)) == 12 and (fault == "ignored seed" or returns == pytest.approx(expected, abs=1e-4))
    assert (result["arms"]["duplicate"]["difference"]["interval"] == [0, 0]) == is_paired


# ------------------------------------------------------------------------------------ registry, download, synthetic


def test_dataset_names_are_normalized():
    assert set(map(registry.normalize_dataset_name, ["hopper-medium", "hopper-medium-v2", "Hopper_medium"])) == {
        "hopper-medium"
    }
    assert len(download.D4RL_CHECKSUMS) == 12 and all(
        registry.normalize_dataset_name(x) == x for x in download.D4RL_CHECKSUMS
    )
    experts = [
        registry.get_expert_dataset([x]) for x in ("walker2d-medium-replay-sim", "hopper-medium", "/a/hopper-medium")
    ]
    assert experts == ["walker2d-expert-sim", "hopper-expert", None]


@pytest.fixture
def set_mirrors(monkeypatch):
    """A loopback server for a small hopper-medium. The first part of the URL's path selects its behavior."""
    content, requests = write_table(make_robot_table()).read_bytes(), []
    monkeypatch.setitem(download.D4RL_CHECKSUMS, "hopper-medium", (len(content), hashlib.sha256(content).hexdigest()))
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            behavior, offset = self.path.split("/")[1], int(self.headers.get("Range", "bytes=0-")[6:-1])
            requests.append((self.path, offset))
            start = offset if behavior in ("flaky", "resumable") else 0
            body = {"wrong": content[:99] + content[:98:-1], "long": content * 2, "html": b"<html>"}.get(
                behavior, content
            )
            status = (
                404 if behavior == "missing" else 416 if behavior == "no-range" and offset else 206 if start else 200
            )
            self.send_response(int(behavior) if behavior.isdigit() and len(requests) < 3 else status)
            self.send_header("Content-Length", str(len(body) - start))
            self.send_header("Retry-After", "7" if behavior == "429" else "")
            self.end_headers()
            self.wfile.write(
                body[start:][: {"short": 100, "stalled": 100, "flaky": len(content) // 5 + 1}.get(behavior)]
            )
            threading.Event().wait(behavior == "stalled")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def set_behaviors(*behaviors):
            ports = {
                name: closed_socket.getsockname()[1] if name == "closed" else server.server_port for name in behaviors
            }
            monkeypatch.setenv(
                "D4RL_MIRROR", ",".join(f"http://127.0.0.1:{port}/{name}" for name, port in ports.items())
            )
            return requests

        yield set_behaviors
        server.shutdown()


def assert_download_succeeds():
    assert registry.fetch_dataset("hopper-medium")[0].read_bytes() == Path("data.hdf5").read_bytes()


@pytest.mark.parametrize("behavior", ["closed", "missing", "stalled", "short", "wrong", "long", "html"])
def test_failing_mirror_leaves_no_file_and_the_next_is_tried(set_mirrors, behavior):
    set_mirrors(behavior)
    with pytest.raises(UserError, match=r"hopper_medium-v2.hdf5.*datasets.*\npython train.py --env hopper-medium-sim$"):
        registry.fetch_dataset("hopper-medium")
    assert not list(Path("datasets").glob("hopper*"))
    set_mirrors(behavior, "good")
    assert_download_succeeds()


def test_interrupted_download_resumes(set_mirrors):
    requests = set_mirrors("flaky")
    assert_download_succeeds()
    assert len(requests) == 5


@pytest.mark.parametrize("status", ["408", "429", "503"])
def test_transient_status_is_retried_with_a_back_off(set_mirrors, status, monkeypatch):
    delays = []
    monkeypatch.setattr(download.time, "sleep", delays.append)
    set_mirrors(status)
    assert_download_succeeds()
    assert delays == ([7, 7] if status == "429" else [delays[0], 2 * delays[0]])


@pytest.mark.parametrize(("behaviors", "offsets"), [(["html", "resumable"], [500, 500]), (["no-range"], [500, 0])])
def test_partial_file_survives_an_html_page_and_restarts_after_416(set_mirrors, behaviors, offsets):
    files.write_file(Path("datasets/.partial-hopper_medium-v2.hdf5"), Path("data.hdf5").read_bytes()[:500])
    requests = set_mirrors(*behaviors)
    assert_download_succeeds()
    assert [offset for _, offset in requests] == offsets


def test_hugging_face_mirror_is_first_and_follows_hf_endpoint(set_mirrors, monkeypatch):
    requests = set_mirrors("good")
    monkeypatch.setenv("HF_ENDPOINT", os.environ.pop("D4RL_MIRROR"))
    monkeypatch.setattr(download, "BERKELEY_URL", os.environ["HF_ENDPOINT"])
    assert_download_succeeds()
    assert requests == [(f"/good/{download.HUGGING_FACE_PATH}/hopper_medium-v2.hdf5", 0)]


def test_file_system_without_locks_fails_unless_the_files_exist(set_mirrors, monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    set_mirrors("good")
    expected = registry.resolve_files(["hopper-medium", "hopper-medium-sim"])
    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    assert registry.resolve_files(["hopper-medium", "hopper-medium-sim"]) == expected
    with pytest.raises(UserError, match="does not support locks: No locks available"):
        registry.fetch_dataset("hopper-expert")


def test_file_is_downloaded_once_and_a_replaced_file_is_refused(set_mirrors):
    requests = set_mirrors("good")
    with ThreadPoolExecutor(4) as pool:
        (path,) = {paths[0] for paths in pool.map(registry.fetch_dataset, ["hopper-medium"] * 4)}
    assert requests == [("/good/hopper_medium-v2.hdf5", 0)]
    run = train.main(["--env", "Hopper_medium", *SMALL_MODEL_FLAGS, "--steps", "1"])
    assert (run.name, run.dataset["sha256"]) == ("hopper-medium-seed0", download.D4RL_CHECKSUMS["hopper-medium"][1])
    write_table(make_robot_table(seed=1), path)
    with pytest.raises(UserError, match="is not D4RL's hopper-medium"):
        data.load("hopper-medium", HOPPER)


def test_synthetic_dataset_is_seeded_generated_once_and_follows_its_policy(monkeypatch):
    monkeypatch.setattr(synthetic, "POLICY_DIRECTORY", shutil.copytree(synthetic.POLICY_DIRECTORY, Path("policies")))
    with ThreadPoolExecutor(2) as pool:
        (path,) = {paths[0] for paths in pool.map(registry.fetch_dataset, ["hopper-medium-sim"] * 2)}
    content, modification_time = path.read_bytes(), path.stat().st_mtime_ns
    assert len(data.load("hopper-medium-sim", HOPPER).episode_returns.unique()) == 6
    assert path.stat().st_mtime_ns == modification_time
    path.write_bytes(content[:1000])
    assert registry.fetch_dataset("hopper-medium-sim")[0].read_bytes() == content
    shutil.copy("policies/hopper-expert.npz", "policies/hopper-medium.npz")
    assert data.load("hopper-medium-sim", HOPPER).episode_returns.mean() > 2200


@pytest.mark.parametrize("name", [name for name in synthetic.SYNTHETIC_DATASETS if "vel" not in name])
def test_synthetic_policy_has_about_the_return_of_d4rl(name):
    robot, _, level = name.partition("-")
    returns = clone.compute_returns(synthetic.generate_shard(name, synthetic.load_policy(name), None, 2000, 12))
    expected, tolerance = clone.D4RL_MEAN_RETURNS[robot][level], {"medium": 0.05, "expert": 0.15}.get(level, 0.3)
    assert abs(returns.mean() - expected) < tolerance * expected + 2.5 * returns.std() / len(returns) ** 0.5


@pytest.mark.parametrize("robot", envs.ROBOTS)
def test_medium_policy_matches_the_policy_of_d4rl(robot):
    teacher, name = clone.read_teacher(get_sample_directory(), robot), f"{robot}-medium"
    columns = concatenate_episodes(synthetic.generate_shard(name, synthetic.load_policy(name), None, 4000, 4))
    mean, std = teacher(columns["observations"], None)
    assert ((np.arctanh(columns["actions"].clip(-0.9999999, 0.9999999)) - mean) / std).std() == pytest.approx(
        1, abs=0.1
    )


def test_cheetah_vel_levels_increase_in_return():
    means = []
    for name in (f"cheetah-vel-{level}" for level in ("novice", "medium", "skilled", "expert")):
        shards = [
            synthetic.generate_shard(name, synthetic.load_policy(name), task, 200, 2) for task in (2, 7, 15, 23, 26)
        ]
        means.append(np.mean([clone.compute_returns(shard) for shard in shards]))
    assert means == sorted(means) and means[1] < -50 and means[3] > -30


# --------------------------------------------------------------------------------------------------------- prompt


@HYPOTHESIS_SETTINGS
@for_all(
    st.lists(st.lists(st.sampled_from([-1, 0.1, 0.7, 3]), min_size=1, max_size=9), min_size=1, max_size=5),
    st.integers(1, 6),
)
def test_best_segment_equals_brute_force(rewards, length):
    lengths, flat = list(map(len, rewards)), np.concatenate(rewards).astype(np.float32)
    episodes = load_table(make_random_table(lengths) | {"rewards": flat}, GENERIC)
    starts = [end - n + i for end, n in zip(np.cumsum(lengths), lengths, strict=True) for i in range(n - length + 1)]
    if starts:
        assert prompt.find_best_segment(episodes, length) == max(
            starts, key=lambda i: flat[i : i + length].sum(dtype=float)
        )
    else:
        with pytest.raises(UserError, match="no episode as long as the prompt"):
            prompt.find_best_segment(episodes, length)


def test_each_arm_builds_its_documented_prompt():
    run, _ = make_run()
    expert = load_table(make_random_table([6, 30], seed=1) | {"rewards": [1] * 10 + [5, 6, 7] + [1] * 23}, GENERIC)
    expert = replace(expert, env_config=HOPPER)
    prompts = [build_test_prompt(arm, run, expert) for arm in ("none", "short", "paper", "sliding", "rebased")]
    assert [each.get_history_length(8) for each in prompts] == [8, 5, 5, 8, 5]
    none, short, paper, _, rebased = (each.to_step_batch(run, 100) for each in prompts)
    assert none.states.shape == short.states.shape == (1, 0, 11)
    assert torch.equal(paper.states[0], run.normalizer.normalize_states(expert.states[10:13]))
    assert paper.timesteps.tolist() == [[4, 5, 6]] and rebased.timesteps.tolist() == [[0, 1, 2]]
    assert 20 * paper.returns_to_go.flatten() == pytest.approx([41, 36, 30])
    assert 20 * rebased.returns_to_go.flatten() == pytest.approx([118, 113, 107])
    sample_prompt = build_test_prompt("random", run, expert)
    timesteps = torch.stack([sample_prompt(seed).timesteps for seed in range(40)])
    assert len(timesteps[:, 0].unique()) > 10 and (timesteps.diff() == 1).all()
    assert torch.equal(sample_prompt(7).timesteps, timesteps[7])
    with pytest.raises(UserError, match="prompt_len=8 must be less than context=8"):
        Policy(run, build_test_prompt("paper", run, expert, 8))


def test_cut_refuses_a_segment_outside_one_episode():
    episodes = load_table(make_robot_table())
    assert prompt.cut(episodes, 20, 10).timesteps.tolist() == list(range(10, 30))
    for length, start in [(20, 11), (20, 90), (20, -20), (20, 95), (0, 0), (2.5, 0)]:
        with pytest.raises(UserError, match=r"past the end|must be from"):
            prompt.cut(episodes, length, start)


def test_selected_segment_equals_the_same_arrays_and_loaded_episodes():
    (run, _), columns = make_run(), make_robot_table(seed=1)
    arrays = {
        "states": columns["observations"],
        "actions": columns["actions"],
        "returns_to_go": columns["rewards"][69::-1].cumsum()[::-1],
    }
    custom = Prompt(**{key: value[32:35].tolist() for key, value in arrays.items()}, timesteps=[2, 3, 4])
    path, options = write_table(columns, "expert.hdf5"), {"prompt_len": 3, "episodes": 2, "target": 30}
    result = compare(run, {"selected": "paper", "custom": custom}, expert=path, segment="1:2", **options)
    none, selected, actual = (row["returns"] for row in result["arms"].values())
    assert actual == pytest.approx(selected, abs=1e-3) != none
    loaded = compare(run, (arm for arm in ["paper"]), expert=data.load(path, "hopper"), segment=(1, 2), **options)
    assert (
        loaded["arms"]["paper"]["returns"] == selected and loaded["prompts"]["paper"] == result["prompts"]["selected"]
    )
    for segment, message in [
        ("3:0", "episode must be from 0 to 2"),
        ("0:28", "past the end"),
        ("0:31", "step must be"),
        ("-1:2", "EPISODE:STEP"),
    ]:
        with pytest.raises(UserError, match=message):
            compare(run, ["paper"], expert=path, segment=segment, **options)


@pytest.mark.parametrize("has_rewards", [True, False])
def test_delayed_or_zero_rewards_keep_the_return_to_go_constant_and_need_a_segment(has_rewards):
    kwargs = {"fault": "zero first reward", "state_dim": 11}
    columns = make_point_table(**kwargs)
    path = write_table(columns | {"rewards": delay_rewards(columns) * has_rewards}, "delayed.hdf5")
    run = train.train_model(env="Point-v0", env_args=kwargs, data=path, steps=1, n_layer=1, n_embd=16)
    policy = Policy.load(run, "paper", write_table(columns, "expert.hdf5"), 5, target=-7)
    assert record_newest_returns_to_go(policy, [5, 5, 5]) == pytest.approx([-7] * 3)
    assert len(policy.window.prompt.returns_to_go.unique()) == 1
    with pytest.raises(UserError, match=r"no best segment.*--segment"):
        Policy.load(run, "paper", path, 5)
    assert Policy.load(run, "paper", path, 5, segment="2:3").prompt_source.timesteps[0] == 3


# ------------------------------------------------------------------------------------------------------ retrieval


@HYPOTHESIS_SETTINGS
@for_all(st.integers(1, 40), st.integers(1, 12))
def test_neighbor_search_equals_brute_force(size, neighbor_count):
    episodes = load_table(make_random_table(), GENERIC)
    index, queries = (
        retrieval.NeighborIndex(episodes, data.Normalizer.fit(episodes), torch.arange(size)),
        torch.randn(3, 11),
    )
    for query, states, actions in zip(queries, *index.find_neighbors(queries, neighbor_count), strict=True):
        rows = (index.states - query).norm(dim=1).argsort()[:neighbor_count]
        assert len(states) == neighbor_count and set(states[:, 0].tolist()) == set(index.states[rows, 0].tolist())
        assert set(actions[:, 0].tolist()) == set(index.actions[rows, 0].tolist())


def test_index_keeps_the_best_episodes_and_breaks_ties_at_random(monkeypatch):
    episodes = load_table(make_random_table([40, 30, 50]) | {"rewards": [1] * 40 + [9] * 30 + [2] * 50}, GENERIC)
    normalizer = data.Normalizer.fit(episodes)
    assert torch.equal(retrieval.build_index(episodes, normalizer, 60).actions, episodes.actions[40:100])
    tied = load_table(
        make_random_table([2] * 200) | {"rewards": np.ones(400), "actions": np.linspace([-1] * 3, 1, 400)}, GENERIC
    )
    assert abs(retrieval.build_index(tied, normalizer, 100).actions.mean()) < 0.25
    monkeypatch.undo()
    with pytest.raises(UserError, match="has 120 steps, and retrieve needs 5,000"):
        retrieval.build_index(episodes, normalizer)


def test_whitening_is_finite_for_identical_and_huge_states():
    x = torch.randn(2, 64, 5) @ torch.ones(5, 5).triu() + 7
    whitened = retrieval.whiten_states(x, x[:, :1])
    assert torch.allclose(whitened[:, :64].mT @ whitened[:, :64] / 64, torch.eye(5), atol=0.02)
    assert torch.allclose(whitened[:, 64], whitened[:, 0], atol=1e-5)
    for degenerate in (x[:, :1].expand(-1, 64, -1), 1e5 * x[..., :1].expand(-1, -1, 5)):
        assert retrieval.whiten_states(degenerate, x[:, :1]).isfinite().all()


@HYPOTHESIS_SETTINGS
@for_all(st.lists(st.floats(-1, 1), min_size=1, max_size=9), st.floats(-3, 3))
def test_action_encoding_keeps_the_bounds_and_is_invertible(values, output):
    actions = torch.tensor([-1, 0, 1, 0.95, *values])
    assert retrieval.encode_actions(actions)[:4] == pytest.approx([-1, 0, 1, 0.811], abs=1e-3)
    assert torch.allclose(retrieval.decode_actions(retrieval.encode_actions(actions)), actions, atol=1e-5)
    assert abs(retrieval.decode_actions(torch.tensor(output))) <= 1


@HYPOTHESIS_SETTINGS
@for_all(st.integers(1, 17), st.integers(1, 6))
def test_linear_fit_is_least_squares(state_dim, action_dim):
    states, actions = torch.randn(2, 67, state_dim) * (1 + torch.arange(state_dim)) + 3, torch.randn(2, 64, action_dim)
    design = torch.cat([states, torch.ones(2, 67, 1)], dim=2)
    expected = design[:, 64:] @ torch.linalg.lstsq(design[:, :64], actions).solution
    actual = retrieval.predict_least_squares(retrieval.whiten_states(states[:, :64], states[:, 64:]), actions)
    assert torch.allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("cache", ["exact", "rolling"])
def test_near_state_uses_the_expert_and_a_distant_one_uses_20_steps_of_history(cache):
    run, expert = make_run(neighbor_count=16, context_length=30)
    arms = [build_test_prompt("retrieve", run, x) for x in (expert, replace(expert, actions=-expert.actions))]
    outputs = []
    for policy in (Policy(run, arm, 30, cache) for arm in (*arms, Prompt(live=20), Prompt())):
        policy.reset(range(2))
        outputs.append(np.stack([policy.act(np.stack([state, state + 50]), 0) for state in expert.states[:25]], axis=1))
    retrieved, negated, short, full = outputs
    assert np.allclose(retrieved[1], short[1], atol=1e-6) and not np.allclose(retrieved[1], full[1], atol=1e-6)
    assert not np.allclose(retrieved[0], short[0], atol=1e-3) and not np.allclose(retrieved[0], negated[0], atol=1e-3)


def test_fallback_keeps_a_minimum_return_to_go_and_is_reported(monkeypatch):
    run, expert = make_run(neighbor_count=16)
    policy = Policy(run, build_test_prompt("retrieve", run, expert), 1000)
    actual = record_newest_returns_to_go(policy, (0, 0.5, 300, -2, 1), np.full(11, 50))
    assert actual == pytest.approx([1000, 999.5, 998, 1000, 999], abs=0.01)
    for distance, fraction in [(0, 0), (1e9, 1)]:
        monkeypatch.setattr(retrieval, "MAX_NEIGHBOR_DISTANCE", distance)
        result = compare(run, ["retrieve"], expert="data.hdf5", episodes=3)
        assert result["arms"]["retrieve"]["prompted_share"] == fraction and f"{fraction:.1%} of its steps" in str(
            result
        )


def test_prompted_recipe_predicts_a_controller_better_than_the_neighbor_mean():
    write_table(make_random_table([20] * 100, dims=(3, 1)))
    run = train.train_model(
        env="Point-v0",
        data="data.hdf5",
        env_args={"state_dim": 3},
        recipe="prompted",
        n_layer=1,
        n_embd=32,
        context=2,
        lr=0.01,
        steps=500,
        precision="fp32",
    )
    columns = make_random_table([20] * 5, seed=1, dims=(3, 1))
    states = columns["observations"]
    for expected in (-0.25 * states[:, :1], 0.25 * states[:, :1]):
        policy = Policy.load(run, "retrieve", write_table(columns | {"actions": expected}, "expert.hdf5"))
        policy.reset(range(100))
        neighbor_means = expected[np.square(states[:, None] - states).sum(2).argsort(1)[:, :64]].mean(1)
        assert np.abs(policy.act(states) - expected).mean() < 0.5 * np.abs(neighbor_means - expected).mean()


# ---------------------------------------------------------------------------------------------- train, checkpoint


def test_paper_recipe_has_the_official_values():
    assert (PAPER.step_count, PAPER.batch_size, PAPER.context_length, PAPER.dropout) == (100_000, 64, 50, 0.1)
    assert [PAPER.get_learning_rate(step) for step in (0, 4999, 9999, 99_999)] == pytest.approx(
        [1e-8, 5e-5, 1e-4, 1e-4]
    )
    transformer = DecisionTransformer(PAPER, 11, 3)
    ((group,),) = (optimizer.param_groups for optimizer in train.create_optimizers(transformer, PAPER))
    assert group["weight_decay"] == 1e-4 and len(group["params"]) == len(list(transformer.parameters()))
    stds = [transformer.blocks[0].mlp.down.weight.std().item(), transformer.embed_timestep.weight.std().item()]
    assert stds == pytest.approx([0.02, 1], rel=0.02) and not transformer.blocks[0].mlp.up.bias.any()


def test_training_loop_equals_a_textbook_loop_with_clipping_and_warm_up():
    flags = "--recipe paper --lr 0.05 --warmup 3 --precision fp32 --batch-size 4 --weight-decay 0.1"
    run, episodes = train_small_run(*flags.split(), steps=6), data.load("data.hdf5", HOPPER)
    torch.manual_seed(0)
    expected = DecisionTransformer(run.recipe, 11, 3)
    optimizer, norms = torch.optim.AdamW(expected.parameters(), weight_decay=0.1), []
    for step in range(6):
        device.set_seed(CPU, 0, step, 0)
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, (step + 1) / 3)
        steps, mask = data.get_batch(episodes, run.normalizer, run.recipe, 4)
        optimizer.zero_grad()
        loss = (expected(steps, model.STATE_TOKENS) - steps.actions)[mask].square().mean()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.25))
        optimizer.step()
        assert run.metrics["loss"][step] == pytest.approx(loss.item(), abs=1e-5)
    assert max(norms) > 0.5 and torch.allclose(run.model.head.weight, expected.head.weight, atol=1e-4)


def test_averaging_recipe_saves_the_weighted_average(monkeypatch):
    history = []

    def record_weights(average, transformer, *args):
        history.append(parameters_to_vector(transformer.parameters()).detach())
        optim.update_weight_average(average, transformer, *args)

    monkeypatch.setattr(train, "update_weight_average", record_weights)
    monkeypatch.setitem(RECIPES, "fast", replace(FAST, averaging_exponent=5, decay_fraction=0))
    train_small_run("--warmup", 0, steps=12)
    coefficients = torch.tensor([math.comb(t + 4, 5) for t in range(1, 13)])  # about t ** 5
    assert torch.allclose(load_weights("run"), coefficients / coefficients.sum() @ torch.stack(history), atol=1e-6)
    assert not torch.allclose(load_weights("run"), history[-1], atol=1e-3)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_muon_agrees_with_torch():
    actual, expected = (
        [torch.zeros(x, requires_grad=True) for x in [(16, 16), (16, 16), (64, 16), (16, 64)]] for _ in range(2)
    )
    reference = torch.optim.Muon(expected, 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    optimizer = optim.Muon(actual, torch.tensor(0.1), 0.5, torch.float32)
    for _ in range(3):
        for a, b in zip(actual, expected, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        reference.step()
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("capability", "has_bf16", "expected"),
    [("AVX512", True, "bf16"), ("AVX512", False, "fp32"), ("AVX2", True, "fp32")],
)
def test_default_precision_follows_the_processor(capability, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert select_device("cpu") == (CPU, expected)


def test_mac_and_gpu_with_an_old_driver_default_to_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert select_device()[0] == CPU and "driver" in capsys.readouterr().err
    assert select_device("mps") == (torch.device("mps"), "fp32")


@pytest.mark.parametrize("recipe", RECIPES.values())
def test_batches_have_no_float64_which_mps_lacks(recipe):
    run, episodes = make_run()
    steps, _ = data.get_batch(episodes, run.normalizer, recipe, 4)
    tensors = [*steps, *retrieval.sample_regression_task(episodes, run.normalizer, 4, 8), *Policy(run).window.history]
    assert {x.dtype for x in tensors} == {torch.float32, torch.int64}


def test_zero_is_a_valid_dropout_weight_decay_and_warm_up():
    recipe = train_small_run("--recipe", "paper", "--dropout", 0, "--weight-decay", 0, "--warmup", 0).recipe
    assert (recipe.dropout, recipe.weight_decay, recipe.get_learning_rate(0)) == (0, 0, 1e-4)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiled_run_has_the_losses_of_an_eager_run():
    flags = "--recipe", "paper", "--dropout", 0, "--warmup", 0, "--lr", 0.01, "--precision", "fp32"
    expected, actual = train_small_run(*flags), train_small_run(*flags, "--out", "compiled", "--compile")
    assert actual.metrics["loss"] == pytest.approx(expected.metrics["loss"], abs=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_init_keeps_the_weights_normalizer_and_ancestors():
    parent = train_small_run("--data", write_table(make_robot_table(seed=1), "expert.hdf5"), "--out", "parent")
    child = train.train_model(init=parent, data="data.hdf5", steps=1, lr=1e-9, out="child")
    assert torch.allclose(load_weights("parent"), load_weights("child"), atol=1e-6)
    assert all(map(torch.equal, parent.normalizer, child.normalizer))
    train.main(["--init", "child", "--data", "data.hdf5", "--steps", "2", "--recipe", "prompted"])
    result = compare("runs/data-from-child-seed0", ["paper"], expert="expert.hdf5", episodes=1)
    assert result["trained_on_expert"] and [each["run"] for each in result["ancestors"]] == ["child", "parent"]
    write_table(make_point_table(), "point.hdf5")
    for flags in ("--data data.hdf5 --n-embd 32", "--data data.hdf5 --n-head 2", "--env Point-v0 --data point.hdf5"):
        with pytest.raises(UserError, match="--init parent has another shape"):
            train.main(["--init", "parent", *flags.split()])


def test_init_keeps_the_env_arguments_and_draws_new_batches(monkeypatch):
    batches, get_batch = [], data.get_batch
    monkeypatch.setattr(data, "get_batch", lambda *args: batches.append(get_batch(*args)) or batches[-1])
    Path("point_module.py").touch()
    flags = "--env", "point_module:Point-v0", "--data", write_table(make_point_table(), "point.hdf5")
    train_small_run(*flags, "--env-arg", "wind=0.5")
    child = train_small_run(*flags, "--init", "run", "--out", "child", "--env-arg", "state_dim=2")
    assert child.train_env_config.kwargs == {"wind": 0.5, "state_dim": 2}
    assert len({steps.states.numpy().tobytes() for steps, _ in batches}) == 10


@pytest.mark.parametrize(("episode_count", "validation_count"), [(19, 0), (59, 2)])
def test_validation_uses_held_out_episodes(episode_count, validation_count, capsys):
    episodes = load_table(make_robot_table([30] * episode_count))
    run = train_small_run("--eval-every", 7, steps=15)
    training, validation = data.split_episodes(episodes)
    assert len(training.episode_lengths) == episode_count - validation_count
    assert not validation or not torch.isin(validation.episode_returns, training.episode_returns).any()
    assert torch.allclose(run.normalizer.state_mean, training.states.mean(0), atol=1e-6)
    rows = np.genfromtxt("run/metrics.csv", delimiter=",", names=True)
    assert rows["step"][np.isfinite(rows["score"])].tolist() == [7, 14, 15] and "score=" in capsys.readouterr().err
    assert np.isfinite(rows["action_error"]).sum() == (3 if validation_count else 0)
    evaluate.main(["run", "--episodes", "1", "--plot", "plot.svg"])
    assert "Validation episodes" in Path("plot.svg").read_text()


def test_run_is_never_overwritten_or_resumed_with_other_settings():
    train_small_run()
    content = Path("run/checkpoint.pt").read_bytes()
    write_table(make_robot_table(seed=1), "other.hdf5")
    for flags, message in {
        "": "already holds a run",
        "--resume --lr 0.1": "lr was",
        "--resume --steps 4": "steps was 5, is 4",
        "--resume --seed 1": "seed was 0, is 1",
        "--resume --data other.hdf5": "data was",
        "--resume --env Hopper-v5": "simulator was",
    }.items():
        with pytest.raises(UserError, match=message):
            train_small_run(*flags.split())
    with files.lock_file(Path("run/checkpoint.pt")), pytest.raises(UserError, match="another process"):
        train_small_run("--resume")
    assert train_small_run("--resume").step == 5 and Path("run/checkpoint.pt").read_bytes() == content
    Path("metrics.csv").write_text("step,loss,accuracy\n")
    with pytest.raises(UserError, match="another program's"):
        train_small_run("--out", ".")


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_extended_run_equals_an_uninterrupted_run(recipe, monkeypatch):
    monkeypatch.setitem(RECIPES, "fast", replace(FAST, averaging_exponent=5, decay_fraction=0))
    flags = "--recipe", recipe, "--eval-every", 5, "--batch-size", 4
    train_small_run(*flags, "--out", "expected", steps=12)
    train_small_run(*flags, steps=7)
    train_small_run(*flags, "--resume", steps=12)
    assert torch.equal(load_weights("run"), load_weights("expected"))
    assert Path("run/metrics.csv").read_text() == Path("expected/metrics.csv").read_text()


def test_run_is_not_extended_after_its_learning_rate_has_decayed():
    train_small_run("--recipe", "multitask", "--warmup", 0)
    with pytest.raises(UserError, match=r"begun to decay.*--init"):
        train_small_run("--resume", steps=6)


@pytest.mark.parametrize("recipe", RECIPES)
def test_killed_run_resumes_bit_for_bit(recipe, capsys):
    write_table(make_robot_table([20] * 20))
    flags = "--recipe", recipe, "--batch-size", 4, "--eval-every", 25 if recipe == "fast" else 0
    train_small_run(*flags, "--out", "expected", steps=60)
    script = "import train; train.CHECKPOINT_INTERVAL_SECONDS = 0; train.main()"
    command, environment = (
        [sys.executable, "-c", script, *make_train_flags(*flags, steps=60)],
        {"PYTHONPATH": str(REPOSITORY_ROOT)},
    )
    with subprocess.Popen(command, env=os.environ | environment) as process:
        while not Path("run/checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert not evaluate.main(["run", "--episodes", "1"])["finished"] and "unfinished" in capsys.readouterr().out
    train_small_run(*flags, "--resume", steps=60)
    assert torch.equal(load_weights("run"), load_weights("expected")) and "older sampler" not in capsys.readouterr().out
    assert Path("run/metrics.csv").read_text() == Path("expected/metrics.csv").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_run(signal_number):
    command = [sys.executable, REPOSITORY_ROOT / "train.py", *make_train_flags(steps=10**6)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        process.stderr.read(1)  # the progress bar
        process.send_signal(signal_number)
        message = process.stderr.read().decode()
    assert process.returncode == 128 + signal_number and "Traceback" not in message
    assert f"stopped at step {load_checkpoint(Path('run')).step};" in message


@pytest.mark.parametrize("fault", ["not finite", "No space left"])
def test_fault_keeps_the_last_good_checkpoint(fault, monkeypatch):
    compute_loss = train.compute_action_loss

    def fail_to_write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def save_and_inject_fault(run, directory):
        save_checkpoint(run, directory)
        if run.step == 3 and fault == "not finite":
            monkeypatch.setattr(train, "compute_action_loss", lambda *args: compute_loss(*args) * torch.nan)
        elif run.step == 3:
            monkeypatch.setattr(os, "fsync", fail_to_write)

    monkeypatch.setattr(train, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(train, "save_checkpoint", save_and_inject_fault)
    with pytest.raises((UserError, OSError), match=fault):
        train_small_run()
    assert load_checkpoint(Path("run")).step == 3 and load_weights("run").isfinite().all()
    assert not list(Path("run").glob(".partial*"))


WRITE_OLD_RUNS = """
import sys, evaluate, numpy as np, train
checkpoint = sys.modules.get("checkpoint") or sys.modules["icdt.checkpoint"]
save, sys.modules.get("icdt.journal", train).SAVE_EVERY = checkpoint.save, -1
checkpoint.save = lambda run, path: save(run, path) or (run.step == 3 and save(run, path / "unfinished"))
for recipe in sys.argv[1].split():
    train.main([*sys.argv[2:], "--recipe", recipe, "--out", recipe])
    policy = evaluate.Policy.load(recipe, "paper", "data.hdf5", device="cpu", precision="fp32")
    np.save(recipe, [policy.act(state, 1) for state in np.load("states.npy")])
evaluate.main([recipe, "--episodes=2", "--json=result.json", "--device=cpu"])
"""


@pytest.mark.parametrize(("commit", "version"), [("88f6a0b", 1), ("91792ea", 2), ("0cce68d", 2)])
def test_runs_of_older_formats_act_as_before_and_resume(commit, version, capsys):
    if subprocess.run(["git", "archive", "-o", Path.cwd() / "old.tar", commit], cwd=REPOSITORY_ROOT).returncode:
        pytest.skip("the git history is not available")
    subprocess.run(["tar", "xf", "old.tar"], check=True)
    np.save("states.npy", states := make_robot_table()["observations"][:30])
    names = list(RECIPES)[: 2 + version]
    flags = [x for x in make_train_flags("--precision", "fp32", "--lr", 0.5, steps=6) if x not in ("--out", "run")]
    process = run_python("-c", WRITE_OLD_RUNS, " ".join(names), *flags, PYTHONPATH="")
    assert process.returncode == 0, process.stderr
    for name in names:
        assert torch.load(f"{name}/checkpoint.pt")["format"] == version
        policy = Policy.load(name, "paper", "data.hdf5", precision="fp32")
        assert np.abs([policy.act(state, 1) for state in states] - np.load(f"{name}.npy")).max() < 1e-4
        old, resumed = load_checkpoint(Path(name)), train_small_run("--out", f"{name}/unfinished", "--resume", steps=6)
        has_same_batches = "batches change" not in capsys.readouterr().out
        assert (
            resumed.recipe == old.recipe
            and resumed.step == 6
            and has_same_batches == (len(resumed.sampler_versions) == 1)
        )
        assert has_same_batches == (name == "paper" or (name, version) == ("fast", 1))
        if has_same_batches:
            assert resumed.metrics["loss"] == pytest.approx(old.metrics["loss"], abs=1e-4)
        with pytest.raises(UserError, match=r"without optimizer state.*--init"):
            train_small_run("--out", name, "--resume", steps=7)
    if old.recipe.averaging_exponent or commit == "0cce68d":
        saved = torch.load("fast/checkpoint.pt")["model"]["head.weight"]
        assert torch.allclose(load_checkpoint(Path("fast/unfinished")).model.head.weight, saved, atol=0.1)
    assert compare("prompted", ["retrieve", "own"], expert="data.hdf5", episodes=1)["trained_on_expert"]
    assert json.loads(Path("result.json").read_text()).keys() <= compare("fast", episodes=1).keys()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("torch.nn.ReLU", lambda inplace: torch.nn.GELU(), "actions that differ"),
        ("torch.nn.LayerNorm", torch.nn.RMSNorm, "Unexpected key"),
    ],
)
def test_checkpoint_of_another_model_is_refused(name, value, cause, monkeypatch):
    train_small_run("--lr", 0.05, steps=30)
    monkeypatch.setattr(name, value)
    with pytest.raises(UserError, match=f"another model than the current model.py: .*{cause}"):
        load_checkpoint(Path("run"))


def test_probe_steps_have_consecutive_timesteps():
    assert (checkpoint.create_random_steps(make_run()[0].model).timesteps.diff() == 1).all()


def test_damaged_newer_or_malicious_checkpoint_is_refused():
    run, path = make_run()[0], Path("run/checkpoint.pt")
    save_checkpoint(run, path.parent)
    content, state, weight = path.read_bytes(), torch.load(path), run.model.head.weight.detach().numpy().tobytes()
    for damaged in (b"", content[:-500], content.replace(weight, weight[::-1])):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            load_checkpoint(path.parent)
    for message, changes in {
        "update icdt": {"format": 99},
        "no field for mlp_ratio": {"settings": state["settings"] | {"mlp_ratio": 2}},
        "not an icdt": {"machine": MaliciousPayload()},
    }.items():
        torch.save(state | changes, path)
        with pytest.raises(UserError, match=message):
            load_checkpoint(path.parent)
    with pytest.raises(UserError, match="pickled code"):
        convert.main([str(path), "--env", "hopper-medium-sim"])
    assert not Path("executed").exists()


TORCHRUN_SCRIPT = """
import os, pathlib, sys, train
os.chdir(sys.argv.pop(1).format(os.environ["RANK"]))
train.main()
assert not any("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


def test_two_processes_average_gradients_and_resume_without_a_shared_directory():
    def run_torchrun(directory, steps):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
        flags = make_train_flags(
            *[
                "--resume",
                "--precision",
                "fp32",
                "--recipe",
                "paper",
                "--lr",
                "0.01",
                "--warmup",
                "0",
                "--batch-size",
                "8",
            ],
            steps=steps,
        )
        process = run_python(
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            *address,
            "script.py",
            directory,
            *flags,
            PYTHONPATH=str(REPOSITORY_ROOT),
        )
        assert process.returncode == 0 and process.stdout.count("is finished") == 1, process.stderr

    Path("script.py").write_text(TORCHRUN_SCRIPT)
    for rank in "01":
        Path(rank).mkdir()
        episodes = load_table(make_robot_table(), path=f"{rank}/data.hdf5")
    run_torchrun("{}", steps=1)
    run_torchrun("{}", steps=3)
    run = load_checkpoint(Path("0/run"))
    torch.manual_seed(0)
    expected = DecisionTransformer(run.recipe, 11, 3)
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01, weight_decay=1e-4)
    for step in range(3):
        optimizer.zero_grad()
        for rank in (0, 1):
            torch.manual_seed(hash((0, step, rank)))
            steps, mask = data.get_batch(episodes, run.normalizer, run.recipe, 4)
            (train.compute_action_loss(expected(steps, model.STATE_TOKENS), steps, mask) / 2).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.25)
        optimizer.step()
    assert torch.allclose(run.model.head.weight, expected.head.weight, atol=1e-5) and not Path("1/run").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graph_has_the_losses_of_eager_training_and_evaluation_matches_the_cpu(recipe, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    flags = "--device", "cuda", "--recipe", recipe, "--lr", 0.002, "--warmup", 30, "--precision", "fp32"
    expected, actual = (
        train_small_run(*flags, steps=60),
        train_small_run(*flags, "--compile", "--out", "graph", steps=60),
    )
    assert actual.metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=0.02)
    assert sum(actual.metrics["loss"][-10:]) < 0.95 * sum(actual.metrics["loss"][:10])
    arms = ["paper", "retrieve"] if recipe == "prompted" else ["paper"]
    for cache in ("exact", "rolling"):
        options = {
            "expert": "data.hdf5",
            "episodes": 2,
            "cache": cache,
            "env_args": {"max_episode_steps": 30},
            "precision": "fp32",
        }
        cpu, cuda = (compare("graph", arms, device=name, **options) for name in ("cpu", "cuda"))
        assert cuda["device"] == "cuda" and cuda["arms"][arms[-1]]["returns"] == pytest.approx(
            cpu["arms"][arms[-1]]["returns"], abs=0.05
        )


# ------------------------------------------------------------------------------------------------------- evaluate


@torch.no_grad()
def run_reference_episode(run, source, target, seed):
    """Run one episode, with a plain forward pass over a newly built window at each step."""
    env, history, total_reward = envs.make_env(run.env_config), [], 0.0
    state, _ = env.reset(seed=seed)
    source = source(seed) if callable(source) else source
    prefix = list(zip(*(x[0] for x in source.to_step_batch(run, target)), strict=True))
    length = source.get_history_length(run.recipe.context_length)
    for t in range(1000):
        return_to_go = torch.tensor([target - total_reward]).float() / run.normalizer.return_scale
        history.append(
            [return_to_go, run.normalizer.normalize_states(torch.tensor(state)), torch.zeros(3), torch.tensor(t)]
        )
        window = prefix + history[-length:] if source.pinned else (prefix + history)[-length:]
        history[-1][2] = run.model(StepBatch(*(torch.stack(x)[None] for x in zip(*window, strict=True))))[0, -1]
        state, reward, terminated, truncated, _ = env.step(history[-1][2].numpy())
        total_reward += reward
        if terminated or truncated:
            return total_reward, t + 1


@pytest.mark.parametrize("arm", ["none", "paper", "sliding", "rebased", "short", "random"])
def test_batched_rollouts_equal_the_reference_loop(arm, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_BATCH_SIZE", 3)
    run, expert = make_run(context_length=6)
    source = build_test_prompt(arm, run, expert)
    returns, lengths = zip(*(run_reference_episode(run, source, 30, seed) for seed in range(9)), strict=True)
    torch.set_num_threads(2)
    row = compare(run, {"arm": source}, episodes=9, target=30)["arms"]["arm"]
    assert row["lengths"] == list(lengths) and min(lengths) > 6 and row["returns"] == pytest.approx(returns, abs=1e-3)


@HYPOTHESIS_SETTINGS
@for_all(
    st.sampled_from(["none", "paper", "sliding", "random"]),
    st.integers(1, 5),
    st.integers(1, 2),
    st.permutations(range(3)),
)
def test_caches_equal_the_plain_call_until_a_rolling_window_slides(arm, prompt_length, n_layer, rows):
    run, expert = make_run(context_length=6, n_layer=n_layer)
    states, outputs, flop_counts = torch.randn(15, 3, 11).numpy(), {}, {}
    for mode in ("plain", "exact", "rolling"):
        policy = Policy(run, build_test_prompt(arm, run, expert, prompt_length), 30, mode.replace("plain", "exact"))
        assert policy.mode != "plain"
        policy.mode = mode
        policy.reset(range(3))
        actions = [policy.act(x, 1)[rows[:2]] for x in states[:4]]
        policy.keep(rows[:2])
        outputs[mode] = np.array(actions + [policy.act(x[rows[:2]], 1) for x in states[4:]])
        with FlopCounterMode(display=False) as counter:
            policy.act(states[0, :2], 1)
        flop_counts[mode] = counter.get_total_flops()
    errors = np.abs(outputs["rolling"] - outputs["plain"]).max((1, 2))
    exact_count = 15 if n_layer == 1 or policy.window.history_length == 1 else 6 if arm == "none" else 6 - prompt_length
    assert np.abs(outputs["exact"] - outputs["plain"]).max() < 1e-5 and errors[:exact_count].max() < 1e-5
    assert exact_count == 15 or errors.max() > 1e-5
    assert flop_counts["rolling"] <= flop_counts["exact"] < flop_counts["plain"]


def test_pruning_no_weights_changes_no_action():
    run, expert = make_run(n_head=1)
    states = torch.randn(20, 11).numpy()

    def compute_actions():
        policy = Policy(run, build_test_prompt("paper", run, expert))
        return [policy.act(state, 1) for state in states]

    expected = compute_actions()
    for layer in run.model.blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            prune.l1_unstructured(layer, "weight", amount=0.0)
    np.testing.assert_allclose(compute_actions(), expected, atol=1e-6)


@pytest.mark.parametrize("cache", ["exact", "rolling"])
@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_copied_policy_continues_independently(cache, copy_function):
    run, expert = make_run()
    policy, states = Policy(run, build_test_prompt("paper", run, expert), cache=cache), torch.randn(12, 11).numpy()
    for state in states[:3]:
        policy.act(state, 1)
    duplicate = copy_function(policy)
    assert np.array_equal([duplicate.act(x, 1) for x in states[3:]], [policy.act(x, 1) for x in states[3:]])


def test_arms_equal_none_only_with_an_empty_prompt_and_the_protocol_is_written():
    save_checkpoint(make_run()[0], Path("runs/a"))
    arms = ["paper", "sliding", "rebased", "short", "random", "own"]
    for length in "03":
        evaluate.main(
            [
                "--icl",
                *arms,
                "--expert=data.hdf5",
                "--prompt-len",
                length,
                "--episodes=3",
                "--seed=2",
                "--json=new/r.json",
            ]
        )
        result = json.loads(Path("new/r.json").read_text())
        assert {result["arms"][arm]["returns"] == result["arms"]["none"]["returns"] for arm in arms} == {length == "0"}
    assert (result["target"], result["seeds"], result["physics"]) == (3600, {"first": 2_000_000, "count": 3}, "d4rl")
    assert result["data"]["sha256"] == hashlib.sha256(Path("data.hdf5").read_bytes()).hexdigest()


def test_model_trained_on_its_expert_data_is_labelled(capsys):
    save_checkpoint(make_run(context_length=24)[0], Path("runs/a"))
    write_table(make_robot_table(seed=1), "expert.hdf5")
    for expert, expected in ("expert.hdf5", False), ("data.hdf5", True):
        result = evaluate.main(["--icl", "paper", "own", "--expert", expert, "--episodes", "1"])
        assert result["trained_on_expert"] == ("Baseline" in capsys.readouterr().out) == expected


def test_policy_drives_a_custom_loop_and_trajectories_record_the_same_steps():
    run, _ = make_run()
    save_checkpoint(run, Path("run"))
    options = {"expert": "data.hdf5", "prompt_len": 3, "target": 30, "precision": "fp32"}
    policy, env = Policy.load("run", "paper", **options), envs.make_env("hopper")
    for seed, trajectory in enumerate(
        compare("run", ["paper"], episodes=2, trajectories=True, **options).get_trajectories("paper")
    ):
        policy.reset()
        (observation, _), reward, rows, done = env.reset(seed=seed), 0.0, [], False
        while not done:
            state, action = observation, policy.act(observation, reward)
            observation, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, terminated, truncated))
            done = terminated or truncated
        for key, column in zip(TRAJECTORY_KEYS, zip(*rows, strict=True), strict=True):
            np.testing.assert_allclose(trajectory[key], column, atol=1e-3)
        assert trajectory["rewards"].sum() == pytest.approx(
            run_reference_episode(run, policy.prompt_source, 30, seed)[0], abs=1e-3
        )


def test_invalid_python_arguments_raise_user_error():
    (run, expert), state = make_run(), np.zeros(11)
    save_checkpoint(run, Path("run"))
    policy = Policy.load("run", env_args={"max_episode_steps": 2})
    policy.act(state)
    steps = {"states": expert.states[:2], "actions": expert.actions[:2]}
    for message, function in {
        r"shape \(1, 11\)": lambda: policy.act(np.zeros(17), 0),
        "observation.*NaN": lambda: policy.act(state + np.nan, 0),
        "array of numbers": lambda: policy.act((state, {}), 0),
        "needs the last reward": lambda: policy.act(state),
        "reward must not be NaN": lambda: policy.act(state, np.inf),
        "reward must have shape": lambda: policy.act(state, [1, 2]),
        "rows from 0 to 0": lambda: policy.keep([3]),
        "seeds must be a non-empty list": lambda: policy.reset(3),
        "call reset": lambda: [policy.act(state, 0) for _ in range(2)],
        "target must be": lambda: Policy.load("run", target=np.nan),
        "prompt_len must be": lambda: Policy.load("run", prompt_len=-1),
        "precision must be": lambda: Policy.load("run", precision="fp16"),
        "cache must be": lambda: Policy.load("run", cache="yes"),
        "an arm must be": lambda: Policy.load("run", 3),
        "run must be": lambda: compare(3),
        "episodes must be": lambda: compare("run", episodes=2.5),
        "not a family": lambda: compare("run", tasks=[1]),
        "trajectories=True": lambda: compare("run", episodes=2).get_trajectories(),
        "episodes are for walker2d": lambda: compare(
            "run", "paper", expert=load_table(make_robot_table(name="walker2d"), "walker2d", "w")
        ),
        "actions must have shape": lambda: Policy(run, Prompt(states=steps["states"])),
        "timesteps must be integers": lambda: Policy(run, Prompt(**steps, timesteps=[999, 1000])),
        "unrecognized arguments: --epochs": lambda: train.train_model(env="hopper-medium-sim", epochs=3),
        "--steps: must be from": lambda: train.train_model(env="hopper-medium-sim", steps=-1),
    }.items():
        with pytest.raises(UserError, match=message):
            function()


def test_each_reset_draws_another_random_segment():
    run, expert = make_run()
    policy, actions = Policy(run, build_test_prompt("random", run, expert)), set()
    for _ in range(8):
        policy.reset()
        actions.add(policy.act(np.zeros(11)).tobytes())
    assert len(actions) > 5


def test_other_simulator_is_recorded_and_keeps_the_target():
    save_checkpoint(make_run()[0], Path("runs/a"))
    default = evaluate.main(["--episodes", "2"])
    result = evaluate.main(["--episodes", "2", "--env", "Hopper-v5", "--env-arg", "healthy_reward=100"])
    assert (result["target"], result["physics"], result["trained_in"]) == (3600, "stock", default["simulator"])
    assert result["simulator"]["kwargs"] == {"healthy_reward": 100} and "was trained for hopper" in str(result)
    assert result["arms"]["none"]["mean"] > 20 * default["arms"]["none"]["mean"]
    assert (
        compare("runs/a", "own", prompt_len=3, episodes=1, env_args={"frame_skip": 8})["prompts"]["own"]["steps"] == 3
    )


def test_own_arm_finds_moved_training_data(capsys):
    save_checkpoint(make_run(context_length=24)[0], Path("runs/a"))
    expected = compare(arms=["own"], episodes=1)["arms"]
    assert capsys.readouterr() == ("", "")
    Path("data.hdf5").rename("moved.hdf5")
    with pytest.raises(UserError, match="--data FILE"):
        compare(arms=["own"])
    assert evaluate.main(["--icl", "own", "--data", "moved.hdf5", "--episodes", "1"])["arms"] == expected
    with pytest.raises(UserError, match="not the data that this run was trained on"):
        compare(arms=["own"], training_data=write_table(make_robot_table(seed=1)))


def test_attention_weights_belong_to_the_last_action():
    run, expert = make_run()
    for parameter in run.model.blocks[1].attention.query.parameters():
        parameter.data.zero_()  # so the second layer's attention is uniform
    policy = Policy(run, build_test_prompt("paper", run, expert), 30)
    for state in expert.states[:2]:
        policy.act(state, 1)
    last = attention.of_last_action(policy)
    assert last.weights.shape == (1, 2, 2, 9 + 5) and np.allclose(last.weights.sum(-1), 1, atol=1e-5)
    assert np.allclose(last.prompt_share[0, 1], 9 / 14) and not np.allclose(last.prompt_share[0, 0], 9 / 14, atol=1e-3)
    save_checkpoint(make_run(context_length=24)[0], Path("run"))
    attention_script.main(["run", "--expert", "data.hdf5", "--plot", "plot.svg"])
    assert "layer 2" in Path("plot.svg").read_text()


def make_prompt_following_run(wind):
    """Return a run whose action is set by the first action and the first return-to-go in its context."""
    path = write_table(make_point_table(), "point.hdf5")
    run = train_small_run("--env", "Point-v0", "--env-arg", f"wind={wind}", "--data", path, "--context=40", steps=1)
    target = run.dataset["target"] / run.normalizer.return_scale
    run.model.forward = lambda x: (x.actions[:, :1] + x.returns_to_go[:, :1] - target).tanh().expand_as(x.actions)
    return run


@pytest.mark.parametrize("arm", ["search", "search-target"])
def test_search_selects_a_good_candidate_on_other_seeds_within_its_budget(arm, monkeypatch):
    seeds, reset = [], envs.EnvBatch.reset
    monkeypatch.setattr(envs.EnvBatch, "reset", lambda self, values: seeds.extend(values) or reset(self, values))
    run, options = make_prompt_following_run(wind=-0.8), {"expert": "point.hdf5", "prompt_len": 10, "episodes": 30}
    result = compare(run, [arm], **options)
    record = result["prompts"][arm]["origin"]["search"]
    assert sum(seed >= 30 for seed in seeds) == record["episodes"] == 150 and "best of 24 candidates" in str(result)
    candidates = build_test_prompt(arm, run, "point.hdf5", 10).candidates
    rows = compare(run, {str(i): x for i, x in enumerate(candidates)}, **options)["arms"]
    assert result["arms"][arm]["mean"] >= sorted(row["mean"] for row in rows.values())[-4] > rows["none"]["mean"]
    assert Policy.load(run, arm, "point.hdf5", 10).prompt_source.provenance == result["prompts"][arm]["origin"]
    assert sum(x.returns_to_go is not None for x in candidates) == (11 if arm == "search" else 0)


def test_search_selects_no_prompt_if_every_candidate_is_worse():
    search = prompt.Search([Prompt(), *[Prompt(target_return=500)] * 23])
    result = compare(make_prompt_following_run(wind=0), {"arm": search}, episodes=5)
    assert result["arms"]["arm"]["returns"] == result["arms"]["none"]["returns"]
    assert "arm: no prompt (the best" in str(result)


def write_family_files(name, tasks, seed=0):
    paths = []
    for task in tasks:
        columns = make_robot_table([30, 30], seed + task, name.replace("_", "-"), task)
        columns["observations"] = np.pad(columns["observations"], [(0, 0), (0, 3)])  # Prompt-DT's 20 columns
        paths.append(write_pickle(split_table(columns), path=f"{name}-{task}-{seed}.pkl"))
    return paths


def test_family_trains_without_held_out_tasks_and_prompts_each_task(capsys, monkeypatch):
    paths = write_family_files("cheetah_vel", [1, 2, 7, 15, 23, 26, 30]) + write_family_files(
        "cheetah_vel", [1], seed=1
    )
    run, output = train_small_run("--env", "cheetah-vel", "--data", *paths, "--eval-every", 5), capsys.readouterr().out
    assert "2 tasks, 6 episodes" in output and "tasks 2, 7, 15, 23, 26 are left out" in output
    assert (run.recipe_name, run.normalizer.return_scale, len(run.dataset["files"])) == ("multitask", 500, 3)
    assert torch.allclose(
        run.normalizer.state_mean, data.load([paths[0], *paths[6:]], "cheetah-vel").states.mean(0), atol=1e-5
    )

    flags = ["run", "--icl", "paper", "wrong", "--expert", *paths, "--episodes", "2", "--cache", "rolling"]
    result = evaluate.main([*flags, "--plot", "plot.svg", "--json", "r.json"])
    tasks = json.loads(Path("r.json").read_text())["tasks"]
    origins = [
        [x["prompts"][arm]["origin"]["data"].split("-")[1] for x in tasks.values()] for arm in ("paper", "wrong")
    ]
    assert origins == [list(tasks), ["26", "26", "2", "2", "2"]] and list(tasks) == ["2", "7", "15", "23", "26"]
    assert result["arms"]["paper"]["returns"] == [
        x for task in tasks.values() for x in task["arms"]["paper"]["returns"]
    ]
    assert tasks["26"]["arms"]["none"]["mean"] < tasks["2"]["arms"]["none"]["mean"] - 100
    assert tasks["7"]["data_returns"]["expert"] == data.load(paths[2], "cheetah-vel").episode_returns.mean()
    assert (result["target"], result["trained_on_expert"]) == (0, False)
    assert re.search(r"\nmean( +-?[\d.]+){4}\n", str(result)) and "speed reached" in Path("plot.svg").read_text()
    with pytest.raises(UserError, match="no file of task 7"):
        compare("run", ["paper"], expert=paths[:2])
    monkeypatch.setattr(evaluate, "SEARCH_ROUNDS", ((3, 1),))
    loaded = compare("run", ["paper", "search"], expert=data.load(paths, "cheetah-vel"), tasks=[7, 26], episodes=1)[
        "tasks"
    ]
    assert all(x["prompts"]["paper"] == tasks[task]["prompts"]["paper"] for task, x in loaded.items())
    assert all(x["prompts"]["search"]["origin"]["search"]["episodes"] == 3 for x in loaded.values())


def test_family_without_held_out_tasks_evaluates_all():
    paths = write_family_files("cheetah_dir", [0, 1])
    result = compare(train_small_run("--env", "cheetah-dir", "--data", *paths), ["wrong"], expert=paths, episodes=1)
    assert (list(result["tasks"]), result["target"], result["trained_on_expert"]) == (["0", "1"], 1500, True)


def test_multitask_model_reads_its_prompt():
    """Each task has its own constant action, which only a prompt reveals at an episode's first step."""
    tables = [make_random_table([2] * 40, i, (2, 1)) | {"actions": np.full((80, 1), i / 5 - 0.8)} for i in range(9)]
    paths = [write_table(columns, f"{i}.hdf5") for i, columns in enumerate(tables)]
    run = train.train_model(
        env="Point-v0", recipe="multitask", n_layer=1, n_embd=32, steps=250, lr=0.01, data=paths, precision="fp32"
    )
    for action in (-0.5, 0.5):
        policy = Policy(run, Prompt(states=torch.randn(2, 2), actions=[action] * 2, returns_to_go=[2, 1]))
        assert policy.act(np.zeros(2)) == pytest.approx([action], abs=0.2)


# ------------------------------------------------------------------------------------------- stats, report, plots


@pytest.mark.parametrize(("n", "t"), [(2, 12.706), (3, 4.303), (10, 2.262), (100, 1.984), (100_000, 1.960)])
def test_interval_is_students(n, t):
    values = np.random.default_rng(0).normal(size=n)
    low, high = stats.interval(values)
    assert (low + high) / 2 == pytest.approx(values.mean()) and stats.interval(values[:1]) is None
    assert (high - low) / 2 / (values.std(ddof=1) / n**0.5) == pytest.approx(t, rel=1e-3)


@pytest.mark.parametrize(("sizes", "std"), [((3, 3), 1), ((3, 3), 5), ((4, 10), 0.2), ((10, 4), 5)])
def test_welch_interval_covers_the_true_difference(sizes, std):
    rng = np.random.default_rng(0)
    intervals = [stats.interval(rng.normal(4, 1, sizes[0]), rng.normal(1, std, sizes[1])) for _ in range(2000)]
    assert np.mean([low < 3 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.022)


def test_differences_are_paired_and_small_returns_keep_their_digits():
    rows = report.summarize_arms({"none": [0, 100, 900], "paper": [5, 105, 905]}, HOPPER)
    assert rows["paper"]["difference"] == {"mean": pytest.approx(5), "interval": [5, 5]}
    result = compare(make_run()[0], episodes=1)
    result["arms"]["none"] |= {"mean": -0.0123, "std": 0.001}
    assert "-0.0123" in str(result)


def test_only_early_terminations_are_reported():
    columns = make_robot_table([30], name="halfcheetah")
    assert (
        prompt.cut(load_table(columns | {"terminals": columns["timeouts"]}, "halfcheetah")).provenance["steps_to_fall"]
        is None
    )
    assert prompt.cut(load_table(make_robot_table([1000])), 20, 5).provenance["steps_to_fall"] > 100


def test_several_runs_and_a_baseline_get_intervals_over_runs(capsys):
    flags = "--env", "Point-v0", "--data", write_table(make_point_table(), "point.hdf5")
    for name, seed in ((name, seed) for name in "ab" for seed in range(3)):
        train_small_run(*flags, "--seed", seed, "--out", f"{name}{seed}", "--lr", {"a": 0.1, "b": 0.01}[name])
    options = ["--icl", "own", "--prompt-len=5", "--episodes=4", "--target", "-5", "-9"]
    printed = evaluate.main(["a0", "a1", "a2", "--baseline", "b*", *options, "--json=r.json", "--plot=plot.svg"])
    result = json.loads(Path("r.json").read_text())
    singles = {name: [evaluate.main([f"{name}{seed}", *options]) for seed in range(3)] for name in "ab"}
    assert result["runs"] == singles["a"] and result["baseline_runs"] == singles["b"]
    for pooled, select in (result, lambda x: x), (result["more_targets"][0], lambda x: x["more_targets"][0]):
        none, own, baseline = (
            np.array([select(x)["arms"][arm]["mean"] for x in singles[name]])
            for name, arm in [("a", "none"), ("a", "own"), ("b", "own")]
        )
        row = pooled["arms"]["own"]
        assert (
            len(row["returns"]) == 12
            and row["mean"] == pytest.approx(own.mean())
            and row["interval"] == stats.interval(own)
        )
        assert row["difference"]["interval"] == stats.interval(own - none)
        assert pooled["baseline"]["own"] == {
            "mean": pytest.approx(own.mean() - baseline.mean()),
            "interval": stats.interval(own, baseline),
        }
    assert "minus baseline" in str(printed) and "minus baseline" in Path("plot.svg").read_text()

    shutil.copytree("a0", "copy")
    train_small_run(*flags, "--out", "wind", "--env-arg", "wind=0.1")
    for arguments, message in {
        "a0 b1": "a0 and b1 differ in more than the seed: lr was 0.1, is 0.01",
        "a0 copy": "same seed",
        "a0 --baseline wind": "different simulators.*wind",
        "a0 a1 --baseline a1 a2": "both a run and a baseline",
    }.items():
        with pytest.raises(UserError, match=message):
            evaluate.main(arguments.split())


def test_plot_has_panels_for_returns_targets_and_training():
    train_small_run("--data", write_table(make_robot_table(), "a$_{$.hdf5"))
    result = evaluate.main(["run", "--icl", "short", "--episodes", "2", "--target", "50", "9", "--plot", "plot.svg"])
    assert [result["target"], result["more_targets"][0]["target"]] == [50, 9]
    assert all(
        x in Path("plot.svg").read_text()
        for x in ("a$_{$", "short", "target normalized score", "minus none", "Training")
    )


@pytest.mark.skipif(not find_library("OSMesa"), reason="no software renderer")
def test_video_shows_the_arms_side_by_side(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    save_checkpoint(make_run(context_length=24)[0], Path("runs/a"))
    process = run_python(
        REPOSITORY_ROOT / "evaluate.py", "--icl", "own", "--episodes", 1, "--video", "arms.gif", DISPLAY=""
    )
    assert process.returncode == 0 and not process.stderr, process.stderr
    with Image.open("arms.gif") as image:
        assert image.size == (480, 240) and image.n_frames > 1
        red, _, blue = np.asarray(image.convert("RGB"), int).transpose(2, 0, 1)
    assert all((red - blue > 30)[:, center - 30 : center + 30].sum() > 200 for center in (120, 360))  # the brown robot


# ---------------------------------------------------------------------------------------------------------- forks

ATTENTION_OUTPUT = "y = dropout(weights, self.dropout, self.training) @ v"
ROTATE = """
        def rotate(y, positions):
            angles = positions[:, None] * torch.ones(y.size(-1) // 2)
            a, b = y.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
        q, k = rotate(q, torch.arange(q.size(2))), rotate(k, torch.arange(k.size(2)))
"""
FORWARD_START = "        x = self.embed_steps(steps)\n"
CACHE_UPDATE = "        if cache is not None:\n            k, v"
SCALED_OUTPUT = "        return self.predict_actions(self.embed_steps(steps), STATE_TOKENS) / 2\n"
CONVOLUTION = "F.avg_pool1d(F.pad(self.value(x).mT, (3, 0)), 4, 1).mT[:, query_slice]"
FORKS = {  # whether --cache rolling remains available, and the edits of model.py
    "scaled output": (False, {FORWARD_START: SCALED_OUTPUT}),
    "relative timesteps": (False, {"(steps.timesteps)": "((steps.timesteps - steps.timesteps[:, :1]).abs())"}),
    "is_causal": (False, {ATTENTION_OUTPUT: "y = F.scaled_dot_product_attention(q, k, v, is_causal=True)"}),
    "rotary": (False, {CACHE_UPDATE: ROTATE + CACHE_UPDATE}),
    "distance bias": (False, {"scores.softmax(": "(scores + torch.arange(k.size(2))).softmax("}),
    "convolution": (False, {"self.out(y.transpose(1, 2).flatten(2))": CONVOLUTION}),
    "renamed, no timesteps": (
        True,
        {
            "class Attention(": "class Mixer(",
            " Attention(config": " Mixer(config",
            "self.embed_timestep = ": "# ",
            "self.embed_timestep.weight.data": "# ",
            "self.embed_timestep(steps.timesteps)": "0",
        },
    ),
}
CHECK_FORK = """
import json, sys, numpy as np, torch, train, test_all
from evaluate import Policy
from icdt import UserError
run = train.main(sys.argv[1:])
torch.manual_seed(0)
test_all.randomize_weights(run.model)
steps = test_all.make_random_steps(2, 8)
assert torch.allclose(train.select_forward(run.model)(steps), run.model(steps), atol=1e-5)
source = Policy.load("run", "paper", "data.hdf5", 3).prompt_source
expected = test_all.run_reference_episode(run, source, 3600, 0)[0]
assert abs(test_all.compare(run, {"arm": source}, episodes=1)["arms"]["arm"]["mean"] - expected) < 1e-3
try:
    print("rolling", Policy(run, cache="rolling").mode)
except UserError as error:
    print(error)
"""


def create_fork(**edits_by_file):
    for name in ("icdt", "scripts"):
        shutil.copytree(REPOSITORY_ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    for name in (*ROOT_MODULES, "test_all"):
        shutil.copy(REPOSITORY_ROOT / f"{name}.py", ".")
    for name, edits in edits_by_file.items():
        path = Path(f"{name}.py" if name in ROOT_MODULES else f"icdt/{name}.py")
        for old, new in edits.items():
            assert path.read_text().count(old) == 1, old
            path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", FORKS)
def test_edited_model_is_evaluated_as_it_was_trained(name):
    supports_rolling, edits = FORKS[name]
    create_fork(model=edits)
    process = run_python("-c", CHECK_FORK, *make_train_flags("--precision=fp32", "--n-layer=2", "--context=8"))
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith("rolling rolling\n" if supports_rolling else "use --cache exact\n")


def test_new_hyperparameter_metric_and_wrapper_take_effect():
    model_edits = {
        "    n_head: int = 1\n": "    n_head: int = 1\n    mlp_ratio: int = 4\n",
        "4 * config.n_embd": "config.mlp_ratio * config.n_embd",
    }
    train_edits = {
        'return {"loss": ': 'return {"mask_mean": mask.float().mean(), "loss": ',
        'return {"return": ': 'return {"std": row["std"], "return": ',
    }
    create_fork(
        model=model_edits,
        train=train_edits,
        envs={"    return env  #": "    return gym.wrappers.TransformReward(env, lambda _: 7.0)  #"},
    )
    assert run_python("train.py", *make_train_flags("--mlp-ratio", 2, "--eval-every", 5)).returncode == 0
    assert torch.load("run/checkpoint.pt")["model"]["blocks.0.mlp.up.weight"].shape == (32, 16)
    assert Path("run/metrics.csv").read_text().startswith("step,loss,return,score,action_error,mask_mean,std\n")
    assert run_python("evaluate.py", "run", "--episodes=2", "--icl", "own", "--json=r.json").returncode == 0
    result = json.loads(Path("r.json").read_text())
    assert result["training"]["mlp_ratio"] == 2 and result["arms"]["own"]["returns"] == [
        7 * x for x in result["arms"]["own"]["lengths"]
    ]


@pytest.mark.parametrize("condition", ["True", "self.training"])
def test_gaussian_head_trains_and_evaluates_or_names_the_cause(condition):
    output = (
        f"y = self.head(self.final_norm(x.float()))\n        return (y.tanh(), y.sin()) if {condition} else y.tanh()"
    )
    model_edits = {
        "return self.head(self.final_norm(x.float())).tanh()": output,
        "return self.predict_actions(x, ALL_TOKENS, cache)[:, STATE_TOKENS]": "query_slice = STATE_TOKENS",
    }
    loss = "mean, log_std = forward(steps)\n"
    loss += "    return {'loss': ((mean - steps.actions).square() / (2 * log_std).exp() / 2 + log_std).mean()}  # "
    create_fork(model=model_edits, train={'return {"loss": ': loss})
    assert run_python("train.py", *make_train_flags()).returncode == 0
    process = run_python("evaluate.py", "run", "--episodes=1")
    assert (
        process.stderr.startswith("error: forward in model.py returned a tuple")
        if condition == "True"
        else process.returncode == 0
    )


def test_reproduce_refuses_results_of_other_code():
    for seed, name in enumerate(["medium", "expert"]):
        write_table(make_robot_table(seed=seed), f"hopper_{name}-sample.hdf5")
    command = [
        "-m",
        "icdt",
        "reproduce",
        "--samples",
        ".",
        "--tasks",
        "hopper-medium",
        "--episodes",
        "1",
        "--icl",
        "paper",
        "--steps",
        "2",
        "--seeds",
        "1",
        *SMALL_MODEL_FLAGS,
    ]
    create_fork()
    assert run_python(*command).returncode == 0
    create_fork(model={"# (B, n_head, queries, keys)": "# a comment", "The Decision Transformer: ": "A docstring: "})
    assert run_python(*command).returncode == 0
    create_fork(model={"nn.ReLU(inplace=True)": "nn.GELU()"})
    assert "was made with other source" in run_python(*command).stderr


# -------------------------------------------------------------------------------------------------------- scripts


@pytest.mark.parametrize("layout", ["transformers", "official", "wrapped"])
def test_imported_model_acts_like_the_original(layout):
    reference, steps = make_reference_model(hidden_size=32, n_head=2), make_random_steps(2, 20)
    if layout == "official":
        reference.encoder.wpe.weight.data.zero_()
        state = {k.replace("encoder.", "transformer."): v for k, v in reference.state_dict().items() if "wpe" not in k}
        torch.save(state | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}, "source")
    elif layout == "wrapped":
        statistics = {"state_mean": np.zeros(11), "count": np.arange(2, dtype=np.int32), "best_return": np.float64(3)}
        torch.save({"model": {f"module.{k}": v for k, v in reference.state_dict().items()}, **statistics}, "source")
    else:
        reference.save_pretrained("source")
    convert.main(["source", "--env", "Generic-v0", "--data", str(write_table(make_random_table())), "--n-head", "2"])
    run = load_checkpoint(Path("runs/data-imported"))
    assert (run.model(steps) - compute_reference_actions(reference, steps)).abs().max() < 1e-5
    assert run.normalizer.state_mean.tolist() == pytest.approx(make_random_table()["observations"].mean(0), abs=1e-6)
    assert (
        run.recipe.context_length == 20 and evaluate.main(["--episodes=1", "--env-arg=max_episode_steps=9"])["finished"]
    )


@pytest.mark.parametrize("uses_raw_states", [False, True])
def test_model_is_not_imported_with_the_wrong_statistics(uses_raw_states):
    reference, columns = make_reference_model(hidden_size=32, n_layer=1), make_random_table([50])
    columns["observations"] = 0.3 * columns["observations"] + np.arange(11) % 2
    episodes = load_table(columns, GENERIC)
    states = episodes.states if uses_raw_states else data.Normalizer.fit(episodes).normalize_states(episodes.states)
    reference.embed_action.weight.data.zero_()
    reference.embed_timestep.weight.data.zero_()
    steps = StepBatch(
        episodes.returns_to_go[:, None, None] / 1000,
        states[:, None],
        episodes.actions[:, None],
        torch.zeros(50, 1).long(),
    )
    write_table(columns | {"actions": compute_reference_actions(reference, steps)[:, 0].detach()})
    reference.save_pretrained("source")
    flags = ["source", "--env", "Generic-v0", "--data", "data.hdf5", "--context", "1"]
    with pytest.raises(UserError, match="Add --raw-states" if uses_raw_states else "Drop --raw-states"):
        convert.main(flags if uses_raw_states else [*flags, "--raw-states"])
    convert.main([*flags, "--raw-states"] if uses_raw_states else flags)
    run = train.train_model(init="runs/data-imported", data="data.hdf5", steps=1)
    assert torch.equal(run.normalizer.normalize_states(episodes.states), states)


@pytest.mark.parametrize("override", [{"activation_function": "gelu"}, {"action_tanh": False}, {"n_inner": 48}])
def test_unsupported_config_is_refused(override):
    make_reference_model(hidden_size=32, **override).save_pretrained("source")
    with pytest.raises(UserError, match=next(iter(override))):
        convert.main(["source", "--env", "hopper-medium-sim"])


def test_unsupported_layout_is_refused():
    weights = make_reference_model(hidden_size=32).state_dict()
    prompt_weights = {f"prompt_{key}": value for key, value in weights.items() if key.startswith("embed_")}
    for state in (
        weights | prompt_weights,
        {k.replace("encoder.h.", "layers."): v for k, v in weights.items()},
        {"a": 1},
    ):
        torch.save(state, "source")
        with pytest.raises(UserError, match="layout of source is not supported"):
            convert.main(["source", "--env", "hopper-medium-sim"])


def test_table_pairs_each_arm_with_its_own_run():
    template = compare(make_run()[0], {"paper": "none", "own": "none"}, episodes=1)

    def make_result(seed, gain):
        means = {"none": 500 * seed, "paper": 500 * seed + 32.54572305 * gain, "own": 500 * seed}  # a score of `gain`
        return template | {"arms": {arm: template["arms"][arm] | {"mean": x} for arm, x in means.items()}}

    results = {
        task: {seed: make_result(seed, gain) for seed, gain in enumerate([-3, 3, 6])}
        for task in ("hopper-medium", "hopper-medium-replay")
    }
    del results["hopper-medium-replay"][0]
    text = table.write_tables(results, "-sim", 6, Path())
    assert (
        "| hopper-medium-sim | +2.0 [-9.4, +13.4] | +0.0 [+0.0, +0.0] |" in text
        and "| mean | +4.5 [-14.6, +23.6] |" in text
    )
    published = [
        [envs.parse_env_name(task).normalize_return(x) for x in pair] for task, pair in table.PUBLISHED_RETURNS.items()
    ]
    assert np.mean(published, axis=0) == pytest.approx([55.4, 54.2], abs=0.05)


def test_reproduce_shards_survives_a_failed_job_and_skips_finished_jobs(capsys, monkeypatch):
    for seed, name in enumerate(["hopper_medium", "hopper_expert"]):
        write_table(make_robot_table(seed=seed), f"{name}-sample.hdf5")
    flags = [
        "--samples",
        ".",
        "--tasks",
        "hopper-medium",
        "hopper-medium-replay",
        "--seeds",
        "1",
        "--episodes",
        "2",
        "--steps",
        "2",
        "--out",
        "grid",
        *SMALL_MODEL_FLAGS,
    ]
    with pytest.raises(UserError, match="1 of 2 jobs failed"):
        reproduce.main(flags)
    output, path = capsys.readouterr(), Path("grid/hopper-medium-sample-seed0.json")
    assert "| hopper-medium-sample | 62.8 | 79.7 |" in output.out
    assert re.search("hopper-medium-replay-sample-seed0 failed.*no such file", output.err)
    result, modification_time = json.loads(path.read_text()), path.stat().st_mtime_ns
    assert list(result["arms"]) == list(prompt.ARMS)[:7]

    write_table(make_robot_table(seed=2), "hopper_medium_replay-sample.hdf5")
    reproduce.main([*flags, "--shard", "0/2"])
    assert "1 of 2 runs," in Path("grid/table.md").read_text()
    reproduce.main([*flags, "--shard", "1/2"])
    assert "Recipe: fast, 2 steps" in Path("grid/table.md").read_text() and path.stat().st_mtime_ns == modification_time
    assert (
        len(json.loads(Path("grid/table.json").read_text())["tasks"]) == 3 and Image.open("grid/table.png").width > 1000
    )
    for key, value in {"steps": "3", "precision": "bf16" if result["precision"] == "fp32" else "fp32"}.items():
        with pytest.raises(UserError, match=f"other {key}"):
            reproduce.main([*flags, f"--{key}", value])
    for name, message in [("hopper_expert", "other expert data"), ("hopper_medium", "other data")]:
        write_table(make_robot_table(seed=9), f"{name}-sample.hdf5")
        with pytest.raises(UserError, match=message):
            reproduce.main(flags)
    monkeypatch.setattr(data, "SAMPLER_VERSION", 99)
    with pytest.raises(UserError, match="other sampler"):
        reproduce.main(flags)


def test_reproduce_runs_a_family():
    write_family_files("cheetah_vel", [1, 2, 7, 15, 23, 26])
    flags = "--samples . --tasks cheetah-vel-expert --seeds=1 --episodes=1 --icl paper --steps=1 --out grid"
    reproduce.main([*flags.split(), *SMALL_MODEL_FLAGS])
    assert "| Task | expert data | own data | none | paper |" in Path("grid/table.md").read_text()


def test_study_measures_each_method_once_and_detects_other_data(capsys, monkeypatch):
    for seed in "01":
        train.main(
            [
                "--env=hopper-medium-sim",
                "--recipe=prompted",
                *SMALL_MODEL_FLAGS,
                "--steps=2",
                "--seed",
                seed,
                "--out",
                seed,
            ]
        )
    monkeypatch.setattr(study, "INDEX_SIZES", (60,))
    monkeypatch.setattr(study, "CLONING_STEPS", 20)
    flags = ["0", "1", "--episodes", "2", "--out", "study"]
    study.main(flags)
    returns = [json.loads(Path(f"study/hopper-medium-sim-seed{seed}.json").read_text())["returns"] for seed in "01"]
    assert returns[0]["none"] == compare("0", episodes=2)["arms"]["none"]["returns"]
    assert min(returns[0]["hybrid"]) > 2 * max(returns[0]["retrieve"])  # the transformer is untrained
    gains = [
        HOPPER.normalize_return(np.mean(x["hybrid"])) - HOPPER.normalize_return(np.mean(x["none"])) for x in returns
    ]
    assert stats.text(np.mean(gains), stats.interval(gains)) in capsys.readouterr().out
    monkeypatch.setattr(evaluate, "compare", None)
    study.main(flags)
    monkeypatch.setattr(synthetic, "STEPS_PER_DATASET", 1999)
    with pytest.raises(UserError, match="another study, with other experts"):
        study.main(flags)


def test_clone_distills_the_policy_in_a_file_and_fits_one_to_episodes(monkeypatch):
    teacher = mlp.build_mlp(11, 6, (8, 8))
    layers = {"fc0": teacher[0].state_dict(), "fc1": teacher[2].state_dict()}
    layers |= {"last_fc": {"weight": teacher[4].weight.data[:3], "bias": torch.tensor([0.5, -0.5, 0])}}
    layers |= {"last_fc_log_std": {"weight": torch.zeros(3, 8), "bias": torch.full((3,), -1.0)}}
    write_table(
        {f"metadata/policy/{name}/{key}": x for name in layers for key, x in layers[name].items()},
        "hopper_medium-v2.hdf5",
    )
    for name, value in {"DISTILLATION_STEPS": 120, "DISTILLATION_EPISODES": {"hopper": 20}}.items():
        monkeypatch.setattr(clone, name, value)
    monkeypatch.setattr(mlp, "POLICY_DIRECTORY", Path())
    clone.main([".", "hopper-medium"])
    policy, ones = dict(np.load("hopper-medium.npz")), np.ones(1)
    states = synthetic.collect_episodes(HOPPER, policy, ones, np.random.default_rng(1))[0]["observations"]
    actual = synthetic.compute_action_distribution(policy, states, ones.repeat(len(states)))
    assert np.abs(np.subtract(actual, clone.read_teacher(Path(), "hopper")(states, ones))).mean() < 0.03

    columns = make_robot_table([200] * 4)
    policy = clone.BehaviorCloningPolicy(split_table(columns), np.ones(4), 300).export_arrays()
    mean, _ = synthetic.compute_action_distribution(policy, columns["observations"], np.ones(800))
    assert np.square(np.tanh(mean) - columns["actions"]).mean() < 0.4 * columns["actions"].var(0).mean()


def test_learn_saves_an_updated_policy_at_each_level(monkeypatch):
    for name, value in {
        "UPDATE_COUNT": 60,
        "WARMUP_STEPS": 50,
        "CHECKPOINT_LEVELS": {2: "novice", 60: "expert"},
    }.items():
        monkeypatch.setattr(learn, name, value)
    monkeypatch.setattr(mlp, "POLICY_DIRECTORY", Path())
    learn.main([])
    novice, expert = (dict(np.load(f"cheetah-vel-{level}.npz")) for level in ("novice", "expert"))
    assert np.abs(novice["weight1"] - expert["weight1"]).max() > 0.005
    assert len(synthetic.generate_shard("cheetah-vel-expert", expert, 3, 200, 1)[0]["rewards"]) == 200


def test_bench_reports_ratios_at_equal_precision_and_runs_beside_a_peer(capsys, monkeypatch):
    seconds = {"transformers fp32": 6, "d3rlpy fp32": 4, "transformers bf16": 3, "icdt fp32": 2, "icdt bf16": 1}
    bench.print_timings("title", {name: functools.partial(float, x) for name, x in seconds.items()}, 3)
    assert re.findall(r"icdt.* ([\d.]+)x", capsys.readouterr().out) == ["2.0", "3.0"]
    monkeypatch.setattr(bench, "STEP_COUNTS", {"cpu": 1})
    for name in ("PAPER", "FAST"):
        monkeypatch.setattr(bench, name, replace(FAST, n_layer=1, n_embd=16))
    monkeypatch.setattr(bench, "time_evaluation", lambda *_: (2.0, 1000))
    bench.main(["train", "evaluate", "--precision", "fp32", "--run", "unused"])
    output = capsys.readouterr().out
    assert len(re.findall(r"(transformers|icdt) fp32.* ms +[\d.]+x", output)) == 3 and re.search(
        r"--icl +2\.000 ms", output
    )


# ------------------------------------------------------------------------------------------------------- commands


def test_root_has_six_files_and_imports_have_no_cycle():
    assert {path.stem for path in REPOSITORY_ROOT.glob("*.py")} == {*ROOT_MODULES, "test_all"}
    paths = [path for pattern in ("*.py", "icdt/**/*.py", "scripts/*.py") for path in REPOSITORY_ROOT.glob(pattern)]
    modules = {".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts): path for path in paths}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                graph[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError
    assert [name for name in order if name in ROOT_MODULES] == ["model", "data", "prompt", "evaluate", "train"]


def test_documented_study_runs_from_a_wheel_beside_files_with_the_same_names(monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=REPOSITORY_ROOT, check=True
    )
    shutil.unpack_archive(next(Path().glob("*.whl")), "site", "zip")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"icdt"}
    assert len(list(Path("site/icdt/policies").glob("*.npz"))) == 13
    for name in (*ROOT_MODULES, "scripts"):
        Path(f"{name}.py").write_text("raise SystemExit('this file belongs to the user')")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    page = (REPOSITORY_ROOT / "docs/study.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    process = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
    assert "minus baseline" in process.stdout and re.search(r"\nrecovery .* [-+][\d.]+ \[.*\]\n", process.stdout)
    assert "add --env puck:Puck-v0" in run_python("-m", "icdt", "evaluate").stderr
    assert (
        run_python(
            "-c", "from icdt.__main__ import SCRIPTS; [__import__(f'icdt.scripts.{x}') for x in SCRIPTS]"
        ).returncode
        == 0
    )


def test_both_commands_learn_from_synthetic_data():
    train.main(
        [
            "--env",
            "hopper-medium-sim",
            "--n-layer",
            "1",
            "--n-embd",
            "32",
            "--batch-size",
            "8",
            "--steps",
            "500",
            "--lr",
            "0.01",
        ]
    )
    assert evaluate.main(["--episodes", "10"])["arms"]["none"]["mean"] > 700  # an untrained Hopper returns under 200


def test_both_commands_learn_from_the_real_sample():
    flags = [
        "--env",
        "hopper",
        "--n-layer",
        "1",
        "--n-embd",
        "64",
        "--context",
        "24",
        "--batch-size",
        "8",
        "--steps",
        "600",
        "--lr",
        "0.005",
    ]
    process = run_python(REPOSITORY_ROOT / "train.py", *flags, "--data", get_sample_path("hopper_medium"))
    assert process.returncode == 0 and "21 episodes, 9,013 steps, 0 rows dropped" in process.stdout, process.stderr
    losses = np.loadtxt("runs/hopper_medium-sample-seed0/metrics.csv", delimiter=",", skiprows=1)[:, 1]
    assert losses[-1] < 0.1 < 0.25 < losses[0]
    process = run_python(
        REPOSITORY_ROOT / "evaluate.py",
        "--icl",
        "--expert",
        get_sample_path("hopper_expert"),
        "--episodes",
        10,
        "--json",
        "r.json",
    )
    assert (
        process.returncode == 0
        and not process.stderr
        and "reward 119.60; the episode terminates 2 steps" in process.stdout
    )
    arms = json.loads(Path("r.json").read_text())["arms"]
    assert arms["none"]["mean"] > 700 and arms["paper"]["returns"] != arms["none"]["returns"]
    assert re.search(r"^paper +[\d.]+ +[\d.]+ +[\d.]+ +[-+][\d.]+ \[", process.stdout, re.MULTILINE)


def test_stray_rank_narrow_encoding_and_closed_pipe_lose_nothing():
    variables = {"RANK": "1", "WORLD_SIZE": "4", "PYTHONIOENCODING": "cp1252"}
    process = run_python(REPOSITORY_ROOT / "train.py", *make_train_flags("--out", "runs/数据"), **variables)
    assert process.returncode == 0 and "is finished" in process.stdout, process.stderr
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, REPOSITORY_ROOT / "evaluate.py", "--episodes=1", "--json=r.json"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, env=os.environ | variables)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (0, b"")
    assert json.loads(Path("r.json").read_text())["run"] == "数据"


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [("train.py", "--env hopper-medium", "hopper-medium-sim"), ("evaluate.py", "", "no run to evaluate")],
)
def test_command_limits_openmp_spinning_and_ends_an_error_in_two_lines(script, flags, message, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    process = run_python(REPOSITORY_ROOT / script, *flags.split(), OMP_DISPLAY_ENV="verbose")
    settings, _, error = process.stderr.rpartition("OPENMP DISPLAY ENVIRONMENT END")
    assert process.returncode == 1 and message in error and len(error.strip().splitlines()) <= 2
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", settings)) <= {"1000"}


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (train, "", "name the data"),
        (train, "--env hoper-medium", "unknown dataset"),
        (train, "--data data.hdf5", "add --env"),
        (train, "--env hopper --data absent.hdf5", "no such file"),
        (train, "--env Nothing-v9 --data data.hdf5", "unknown simulator"),
        (train, "--env absent_module:A-v0 --data data.hdf5", "cannot import absent_module"),
        (train, "--env hopper --data data.hdf5 --n-head 3", "not a multiple"),
        (train, "--env hopper-medium-sim --lr nan", "must be from"),
        (train, "--env hopper-medium-sim --dropout 1", "must be from"),
        (train, "--env hopper-medium-sim --device tpu", "no device"),
        (train, "--env hopper-medium-sim --init absent", "no run in absent"),
        (train, "--env hopper-medium-sim --seed 0 --seed 1", "--seed takes one value"),
        (reproduce, "--sim --shard 2/2", "must be I/N"),
        (evaluate, "absent", "no run in absent"),
        (evaluate, "--icl", "--expert FILE"),
        (evaluate, "--icl --prompt-len 2 --prompt-len 4", "--prompt-len takes one value, but got 2 and 4"),
        (evaluate, "--icl retrieve", "python train.py --env hopper --data .*data.hdf5.* --recipe prompted"),
        (evaluate, "--icl best", "unknown arm"),
        (evaluate, "--icl wrong", "needs a family"),
        (evaluate, "--icl --expert walker.hdf5", "another robot"),
        (evaluate, "--json runs/a/checkpoint.pt", "not a result"),
        (evaluate, "--json runs/a/metrics.csv", "not a result"),
        (evaluate, "--json e.hdf", "not a result"),
        (evaluate, "--json metadata.json", "not a result"),
        (evaluate, "--json a.png --plot a.png", "different files"),
        (evaluate, "--plot data.hdf5/a.png", "cannot write"),
        (evaluate, "--segment 1:2", "no effect without --icl"),
        (evaluate, "--env walker2d", "another robot"),
        (evaluate, "--env-arg gravity=3", "gravity"),
        (evaluate, "--env-arg gravity", "KEY=VALUE"),
        (evaluate, "--env-arg max_episode_steps=2000", "max_episode_steps=2000 exceeds max_timestep=1000"),
    ],
)
def test_invalid_flags_are_refused_with_their_cause(module, flags, message):
    save_checkpoint(make_run()[0], Path("runs/a"))
    for name in ("walker.hdf5", "e.hdf", "main_data.hdf5"):
        write_table(make_random_table(dims=(17, 6)), name)
    with pytest.raises(UserError, match=message):
        module.main(flags.split())
