"""The MLP of the `-sim` policies and of the behavior cloning baseline."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from icdt.datasets.synthetic import POLICY_DIRECTORY
from icdt.envs import Arrays


def build_mlp(input_dim: int, output_dim: int, hidden_dims: tuple[int, ...] = (128, 128)) -> nn.Sequential:
    layers = [nn.Linear(*dims) for dims in pairwise((input_dim, *hidden_dims, output_dim))]
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.SiLU())][:-1])


def apply_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
    optimizer.step()


def fit_mlp(mlp: nn.Module, compute_loss: Callable[[], Tensor], step_count: int) -> None:
    optimizer = torch.optim.AdamW(mlp.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=step_count)
    for _ in range(step_count):
        apply_gradient_step(optimizer, compute_loss())
        schedule.step()


def export_policy(mlp: nn.Sequential, **values: np.ndarray | float) -> Arrays:
    """Return the arrays of synthetic.compute_action_distribution, rounded to the float16 in which they are stored."""
    arrays = {key: np.asarray(value) for key, value in values.items()}
    for i, layer in enumerate(layer for layer in mlp if isinstance(layer, nn.Linear)):
        arrays |= {f"weight{i}": layer.weight.detach().numpy(), f"bias{i}": layer.bias.detach().numpy()}
    return {key: array.astype(np.float16).astype(np.float32) for key, array in arrays.items()}


def save_policy(name: str, policy: Arrays) -> None:
    arrays = {key: array.astype(np.float16) for key, array in policy.items()}
    np.savez_compressed(POLICY_DIRECTORY / name, allow_pickle=False, **arrays)
