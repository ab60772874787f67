"""Refit the policies of the `-sim` datasets to real D4RL data, or compare the two.

    python -m icdt clone SAMPLES [NAME ...]            writes icdt/policies/NAME.npz
    python -m icdt clone SAMPLES [NAME ...] --compare  prints a table

A medium policy is distilled from the policy in `metadata/policy` of a file such as hopper_medium-v2.hdf5, anywhere
under the directory SAMPLES. The others are fitted to files such as hopper_expert-sample.hdf5 by maximum likelihood,
and then one value is set by rollouts so that the mean return is near that of the full D4RL file.
"""

from pathlib import Path

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from icdt import UserError, cli
from icdt.datasets import registry, synthetic
from icdt.datasets.synthetic import collect_episodes
from icdt.device import DTYPES, select_device
from icdt.envs import TRAJECTORY_KEYS, Arrays, EnvConfig
from icdt.optim import Muon
from scripts.mlp import apply_gradient_step, build_mlp, export_policy, fit_mlp, save_policy

D4RL_MEAN_RETURNS = {
    "hopper": {"medium": 1422, "medium-replay": 467, "expert": 3511},
    "walker2d": {"medium": 2852, "medium-replay": 683, "expert": 4921},
    "halfcheetah": {"medium": 4770, "medium-replay": 3093, "expert": 10656},
}
DISTILLATION_STEPS, CLONING_STEPS = 6000, 4000
DISTILLATION_EPISODES = {"hopper": 150, "walker2d": 500, "halfcheetah": 150}  # Walker2d's falls are rare and varied
PPO_NOISE_SCALE = 0.6  # of the cloned action noise


def read_episodes(spec: registry.DatasetSpec, robot: str) -> list[Arrays]:
    episodes = data.load(spec, robot)
    columns = (
        x.split(episodes.episode_lengths.tolist()) for x in (episodes.states, episodes.actions, episodes.rewards)
    )
    return [dict(zip(TRAJECTORY_KEYS, map(np.asarray, each), strict=False)) for each in zip(*columns, strict=True)]


def concatenate_column(episodes: list[Arrays], key: str) -> np.ndarray:
    return np.concatenate([episode[key] for episode in episodes])


def compute_returns(episodes: list[Arrays]) -> np.ndarray:
    return np.array([episode["rewards"].sum() for episode in episodes])


def read_teacher(directory: Path, robot: str) -> synthetic.Distribution:
    """Return the policy that recorded D4RL's medium file: two ReLU layers on raw observations."""
    for path in sorted(directory.rglob(f"{robot}_medium-*.hdf5")):
        with h5py.File(path) as file:
            if group := file.get("metadata/policy"):
                names = "fc0", "fc1", "last_fc", "last_fc_log_std"
                layers = [[torch.tensor(group[name][key][:]).float() for key in ("weight", "bias")] for name in names]
                break
    else:
        raise UserError(f"no file {robot}_medium-*.hdf5 under {directory} has the key 'metadata/policy'")

    def compute_distribution(states: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = F.linear(F.linear(torch.tensor(states).float(), *layers[0]).relu(), *layers[1]).relu()
        return F.linear(x, *layers[2]).numpy(), F.linear(x, *layers[3]).clamp(-20, 2).exp().numpy()

    return compute_distribution


def distill_policy(teacher: synthetic.Distribution, robot: str, rng: np.random.Generator) -> Arrays:
    """Fit the teacher's mean and std on the states that it visits, and on noisy copies of them."""
    episodes = collect_episodes(EnvConfig(robot), teacher, np.ones(DISTILLATION_EPISODES[robot]), rng)
    states = torch.tensor(concatenate_column(episodes, "observations"))
    mean, std = states.mean(0).half().float(), states.std(0).half().float()
    mlp = build_mlp(states.size(1) + 1, 2 * episodes[0]["actions"].shape[1], (256, 256, 256))
    dtype, matrices = DTYPES[select_device("cpu")[1]], [mlp.get_parameter(f"{i}.weight") for i in (2, 4)]
    others = [p for p in mlp.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = torch.optim.AdamW(others, weight_decay=0, fused=True), Muon(matrices, torch.zeros(()), 0, dtype)
    states = torch.cat([states + scale * std * torch.randn_like(states) for scale in (0, 0.02, 0.05, 0.1)])
    target_mean, target_std = map(torch.from_numpy, teacher(states.numpy(), np.ones(1)))
    inputs = F.pad((states - mean) / std, (0, 1), value=1)
    for step in range(DISTILLATION_STEPS):
        rows = torch.randint(len(states), (1024,))
        with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            action_mean, log_std = mlp(inputs[rows]).float().chunk(2, dim=1)
        errors = ((action_mean - target_mean[rows]) / target_std[rows]).square() / 2
        (errors + (log_std - target_std[rows].log()).square()).mean().backward()  # the KL divergence, to second order
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.02 * min((step + 1) / 100, 1 - step / DISTILLATION_STEPS)
            optimizer.step()
            optimizer.zero_grad()
    return export_policy(mlp, mean=mean.numpy(), std=std.numpy(), noise=1, power=0)


class BehaviorCloningPolicy:
    """A Gaussian MLP, fitted to episodes that each have a skill."""

    def __init__(self, episodes: list[Arrays], skills: np.ndarray, step_count: int) -> None:
        states = concatenate_column(episodes, "observations")
        self.mean, self.std = states.mean(0), states.std(0)
        self.x, self.y = self.build_examples(episodes, skills)
        self.mlp = build_mlp(self.x.size(1), 2 * self.y.size(1))
        fit_mlp(self.mlp, self.compute_imitation_loss, step_count)

    def build_examples(self, episodes: list[Arrays], skills: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the inputs, and the actions before their tanh."""
        skills = skills.repeat([len(episode["rewards"]) for episode in episodes])
        x = np.column_stack([(concatenate_column(episodes, "observations") - self.mean) / self.std, skills])
        return torch.tensor(x).float(), torch.tensor(concatenate_column(episodes, "actions")).clamp(
            -0.9999, 0.9999
        ).atanh()

    def compute_nll(self, x: Tensor, y: Tensor, noise_scale: float = 1) -> Tensor:
        mean, log_std = self.mlp(x).chunk(2, dim=1)
        log_std = log_std.clamp(*synthetic.LOG_STD_RANGE)
        return ((y - mean) / (noise_scale * log_std.exp())).square() / 2 + log_std

    def compute_imitation_loss(self) -> Tensor:
        rows = torch.randint(len(self.x), (256,))
        return self.compute_nll(self.x[rows], self.y[rows]).mean()

    def export_arrays(self, noise_scale: float = 1, power: float = 0) -> Arrays:
        return export_policy(self.mlp, mean=self.mean, std=self.std, noise=noise_scale, power=power)

    def finetune_ppo(self, robot: str, rng: np.random.Generator, iteration_count: int = 60) -> None:
        """Ten episodes show too few recoveries, so a cloned expert falls. PPO with imitation corrects that."""
        critic = build_mlp(self.x.size(1), 1)
        actor_optimizer = torch.optim.Adam(self.mlp.parameters(), 1e-4, fused=True)
        critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, fused=True)
        for iteration in range(iteration_count):
            episodes = collect_episodes(EnvConfig(robot), self.export_arrays(PPO_NOISE_SCALE), np.ones(30), rng)
            x, y = self.build_examples(episodes, np.ones(30))
            rewards, terminated, truncated = (concatenate_column(episodes, key) for key in TRAJECTORY_KEYS[2:])
            x, rewards = x.clamp(-20, 20), rewards * 10 / D4RL_MEAN_RETURNS[robot]["expert"]
            with torch.no_grad():
                values, old_nll = critic(x)[:, 0].numpy(), self.compute_nll(x, y, PPO_NOISE_SCALE).sum(1)
            errors = rewards + 0.99 * np.where(terminated, 0, np.where(truncated, values, np.roll(values, -1))) - values
            for i in reversed(np.flatnonzero(~(terminated | truncated))):
                errors[i] += 0.99 * 0.95 * errors[i + 1]  # generalized advantage estimation
            targets, advantages = torch.tensor(values + errors), torch.tensor((errors - errors.mean()) / errors.std())
            for rows in torch.randint(len(x), (100, 1024)):
                apply_gradient_step(critic_optimizer, (critic(x[rows])[:, 0] - targets[rows]).square().mean())
                if iteration >= 5:  # the critic trains alone first
                    ratio = (
                        (old_nll[rows] - self.compute_nll(x[rows], y[rows], PPO_NOISE_SCALE).sum(1)).clamp(max=3).exp()
                    )
                    gain = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows]).mean()
                    apply_gradient_step(actor_optimizer, 0.2 * self.compute_imitation_loss() - gain)


def fit_policy(samples: Path, robot: str, level: str) -> Arrays:
    torch.manual_seed(0)
    rng, goal = np.random.default_rng(0), D4RL_MEAN_RETURNS[robot][level]
    if level == "medium":
        return distill_policy(read_teacher(samples, robot), robot, rng)
    episodes = read_episodes(registry.get_sample_path(samples, f"{robot}-{level}"), robot)

    def measure_returns(skills: np.ndarray, noise_scale: float = 1) -> np.ndarray:
        return compute_returns(collect_episodes(EnvConfig(robot), policy.export_arrays(noise_scale), skills, rng))

    if level == "medium-replay":  # an episode's skill is its return, and the medium policy has the highest skill
        episodes += read_episodes(registry.get_sample_path(samples, f"{robot}-medium"), robot)
        returns, skills = compute_returns(episodes), np.linspace(0, 1, 400) ** 2
        policy = BehaviorCloningPolicy(episodes, (returns - returns.min()) / np.ptp(returns), 2 * CLONING_STEPS)
        curve, quantiles = np.polynomial.Polynomial.fit(skills, measure_returns(skills), 4), np.linspace(0, 1, 10_000)
        return policy.export_arrays(
            power=min(np.geomspace(0.1, 10, 200), key=lambda p: abs(curve(quantiles**p).mean() - goal))
        )
    policy = BehaviorCloningPolicy(episodes, np.ones(len(episodes)), CLONING_STEPS)
    if measure_returns(np.ones(100), PPO_NOISE_SCALE).mean() < 0.9 * goal:
        policy.finetune_ppo(robot, rng)
    scales = (x for x in np.arange(10, 0, -1) / 10 if measure_returns(np.ones(100), x).mean() >= 0.9 * goal)
    return policy.export_arrays(next(scales, 0))


def compare_datasets(samples: Path, robot: str, level: str) -> str:
    cells = [f"{robot}-{level}", str(D4RL_MEAN_RETURNS[robot][level])]
    for spec in (registry.get_sample_path(samples, f"{robot}-{level}"), f"{robot}-{level}-sim"):
        episodes = data.load(spec, robot)
        returns = episodes.episode_returns.numpy()
        cells += [f"{returns.mean():.0f} ± {returns.std():.0f}", f"{len(episodes) / len(returns):.0f}"]
    if level == "medium":  # the std of the actions, standardized by the teacher's distribution
        mean, std = read_teacher(samples, robot)(episodes.states.numpy(), np.ones(1))
        cells.append(
            f"{((episodes.actions.double().clamp(-1 + 1e-7, 1 - 1e-7).atanh().numpy() - mean) / std).std():.3f}"
        )
    return f"| {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("samples", type=cli.parse_path, help="the directory of the real files")
    parser.add_argument("names", nargs="*", help="such as hopper-medium (default: all nine)")
    parser.add_argument("--compare", action="store_true", help="compare the -sim datasets with the samples")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for name in args.names or [f"{robot}-{level}" for robot, levels in D4RL_MEAN_RETURNS.items() for level in levels]:
        robot, _, level = name.partition("-")
        if level not in D4RL_MEAN_RETURNS.get(robot, {}):
            raise UserError(f"unknown policy {name!r}; an example is hopper-medium")
        if args.compare:
            cli.print_line(compare_datasets(args.samples, robot, level))
        else:
            save_policy(name, fit_policy(args.samples, robot, level))
