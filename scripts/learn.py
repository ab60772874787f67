"""Learn the policies of the cheetah-vel `-sim` datasets by reinforcement learning.

    python -m icdt learn

It is soft actor-critic (Haarnoja et al. 2018) with the goal speed as an input. A step's reward can be computed for
any goal, so each stored step trains every task. Intermediate checkpoints are the skill levels.
"""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from icdt import cli, envs
from icdt.datasets.synthetic import FIRST_SEED, LOG_STD_RANGE
from scripts.mlp import apply_gradient_step, build_mlp, export_policy, save_policy

UPDATE_COUNT, WARMUP_STEPS, BATCH_SIZE, DISCOUNT = 200_000, 5000, 256, 0.97
CHECKPOINT_LEVELS = {4000: "novice", 6000: "medium", 24_000: "skilled", UPDATE_COUNT: "expert"}
MAX_GOAL_VELOCITY = 3.1
STATE_STD = torch.tensor([0.3] * 8 + [1.5] * 3 + [6.0] * 6)  # positions, torso velocities, joint velocities


def train_sac() -> Iterator[tuple[int, envs.Arrays]]:
    """Yield the policy at each update count of CHECKPOINT_LEVELS."""
    torch.manual_seed(0)
    env = envs.make_env(envs.EnvConfig("halfcheetah", max_steps=200))
    actor, critics = build_mlp(18, 12), torch.nn.ModuleList([build_mlp(24, 1), build_mlp(24, 1)])
    targets, log_temperature = copy.deepcopy(critics).requires_grad_(False), torch.tensor(-2.0, requires_grad=True)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), log_temperature], fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), fused=True)

    def sample_actions(states: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions and their log-probability."""
        mean, log_std = actor(torch.cat([states, goals], 1)).chunk(2, 1)
        log_std, noise = log_std.clamp(*LOG_STD_RANGE), torch.randn_like(mean)
        actions = (mean + log_std.exp() * noise).tanh()
        log_prob = -noise.square() / 2 - log_std - 0.919 - (1 - actions.square() + 1e-6).log()
        return actions, log_prob.sum(1, keepdim=True)

    def compute_q_values(networks: torch.nn.ModuleList, states: Tensor, goals: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([states, goals, actions], 1)
        return torch.cat([net(x) for net in networks], 1)

    replay_buffer = torch.zeros(2 * (WARMUP_STEPS + UPDATE_COUNT), 17 + 6 + 1 + 17 + 1)
    for row in range(len(replay_buffer)):
        if row % 200 == 0:
            state = torch.tensor(env.reset(seed=FIRST_SEED + row)[0]).float() / STATE_STD
            goal = MAX_GOAL_VELOCITY * torch.rand(1)
        with torch.no_grad():
            action = sample_actions(state[None], goal[None])[0][0]
        observation, *_, info = env.step(action.numpy())
        state, previous_state = torch.tensor(observation).float() / STATE_STD, state
        replay_buffer[row] = torch.cat([previous_state, action, torch.tensor([info["x_velocity"]]), state, goal])
        update = row // 2 + 1 - WARMUP_STEPS
        if row % 2 or update < 1:
            continue

        states, actions, speeds, next_states, goals = replay_buffer[torch.randint(row, (BATCH_SIZE,))].split(
            [17, 6, 1, 17, 1], 1
        )
        goals = torch.where(torch.rand(BATCH_SIZE, 1) < 0.5, goals, MAX_GOAL_VELOCITY * torch.rand(BATCH_SIZE, 1))
        rewards = -(speeds - goals).abs() - 0.05 * actions.square().sum(1, keepdim=True)
        temperature = log_temperature.detach().exp()
        for optimizer in (actor_optimizer, critic_optimizer):
            optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 2.1 - 2 * update / UPDATE_COUNT)
        with torch.no_grad():
            sampled_actions, log_prob = sample_actions(next_states, goals)
            next_values = (
                compute_q_values(targets, next_states, goals, sampled_actions).amin(1, keepdim=True)
                - temperature * log_prob
            )
        target_q = (rewards + DISCOUNT * next_values).expand(-1, 2)
        apply_gradient_step(critic_optimizer, F.mse_loss(compute_q_values(critics, states, goals, actions), target_q))
        if update % 2 == 0:
            sampled_actions, log_prob = sample_actions(states, goals)
            loss = (temperature * log_prob - compute_q_values(critics, states, goals, sampled_actions)).mean()
            apply_gradient_step(actor_optimizer, loss - log_temperature * (log_prob.detach().mean() - 6))
            with torch.no_grad():
                torch._foreach_lerp_(list(targets.parameters()), list(critics.parameters()), 0.02)
        if update in CHECKPOINT_LEVELS:
            yield update, export_policy(actor, mean=0, std=STATE_STD.numpy(), noise=1)


def main(argv: list[str] | None = None) -> None:
    cli.Parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    for update, policy in train_sac():
        save_policy(f"cheetah-vel-{CHECKPOINT_LEVELS[update]}", policy)
        cli.print_line(f"saved cheetah-vel-{CHECKPOINT_LEVELS[update]}, after {update:,} updates")
