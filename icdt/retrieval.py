"""The arm `retrieve`, a prompt of the expert steps nearest to the current state, and its auxiliary training loss.

A model trained on one policy has no reason to read a prompt. So the recipe `prompted` adds a regression task that only
the prompt can solve: neighboring training states with the actions of a random controller. See docs/retrieval.md.

K counts retrieved steps, Q counts query states, and D is the state dimension.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Episodes, Normalizer
from icdt import UserError
from icdt.recipes import Recipe
from model import DecisionTransformer

MAX_INDEX_SIZE = 100_000  # expert steps, from the best episodes
MIN_INDEX_SIZE = 5000  # in a smaller index, neighbors pass the distance test but are too sparse for a fit
MAX_NEIGHBOR_DISTANCE = 0.5  # RMS over the state's dimensions, in standard deviations
FALLBACK_HISTORY_LENGTH = 20  # steps of history, for a state without a near neighbor
QUERY_COUNT = 32  # per regression task; they share the cost of reading the prompt
ATANH_SCALE = math.atanh(0.95)  # at 1, `encode_actions` would map the bounds to infinity


class RetrievalTransformer(DecisionTransformer):
    def __init__(self, recipe: Recipe, state_dim: int, action_dim: int, max_timestep: int = 1000) -> None:
        super().__init__(recipe, state_dim, action_dim, max_timestep)
        self.neighbor_count = recipe.neighbor_count
        self.embed_neighbor = nn.Linear(state_dim + 2 * action_dim + 1, recipe.n_embd)

    def predict_from_neighbors(self, states: Tensor, actions: Tensor) -> Tensor:
        """Map K + Q whitened states and K actions to Q actions. Experts reach the bounds, so the range is [-3, 3]."""
        K = actions.size(1)
        # The factors give each part about the magnitude of an action.
        features = torch.cat([actions, 3 * (actions - actions.mean(1, keepdim=True))], dim=2)
        x = torch.cat([states / 3, F.pad(features, (0, 0, 0, states.size(1) - K))], dim=2)
        x = F.pad(x, (0, 1), value=4)  # the token type; it is large, so that LayerNorm scales all tokens alike
        x[:, K:, -1] *= -1
        return 3 * self.predict_actions(self.embed_neighbor(x).to(self.compute_dtype), slice(K, None))


def get_model_class(recipe: Recipe) -> type[DecisionTransformer]:
    return RetrievalTransformer if recipe.neighbor_count else DecisionTransformer


class NeighborIndex:
    def __init__(self, episodes: Episodes, normalizer: Normalizer, rows: Tensor) -> None:
        self.states = normalizer.normalize_states(episodes.states[rows])
        self.actions = normalizer.normalize_actions(episodes.actions[rows])
        self.columns, self.bias = self.states.T.contiguous(), -self.states.square().sum(1) / 2

    def find_neighbors(self, states: Tensor, K: int) -> tuple[Tensor, Tensor]:
        """Return the K nearest states and their actions. An index with fewer than K steps repeats them."""
        similarity = torch.addmm(self.bias, states, self.columns)  # -distance ** 2 / 2, plus a constant for each row
        rows = similarity.topk(min(K, len(self.states)), sorted=False).indices
        rows = rows.repeat(1, math.ceil(K / rows.size(1)))[:, :K]
        return self.states[rows], self.actions[rows]


def build_index(episodes: Episodes, normalizer: Normalizer, size: int = MAX_INDEX_SIZE) -> NeighborIndex:
    """Index `size` steps of the episodes with the highest returns. Ties are broken at random."""
    if len(episodes) < MIN_INDEX_SIZE:
        raise UserError(f"{episodes.name} has {len(episodes):,} steps, and retrieve needs {MIN_INDEX_SIZE:,}")
    order = torch.randperm(len(episodes.episode_returns), generator=torch.Generator().manual_seed(0))
    order = order[episodes.episode_returns[order].argsort(descending=True, stable=True)]
    ends, lengths = episodes.episode_lengths.cumsum(0)[order], episodes.episode_lengths[order]
    rows = torch.arange(len(episodes)) + (ends - lengths.cumsum(0)).repeat_interleave(lengths)
    return NeighborIndex(episodes, normalizer, rows[:size])


def whiten_states(neighbors: Tensor, queries: Tensor) -> Tensor:
    """Return both, (B, K + Q, D), in coordinates in which the neighbors have zero mean and identity covariance."""
    _, K, D = neighbors.shape
    x = torch.cat([neighbors, queries], dim=1) - neighbors.mean(1, keepdim=True)
    covariance = x[:, :K].mT @ x[:, :K] / K
    ridge = 5e-5 + 1e-6 * covariance.amax((1, 2), keepdim=True)  # keeps it invertible in fp32
    factor = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(D)).L
    return torch.linalg.solve_triangular(factor, x.mT, upper=False).mT


def encode_actions(actions: Tensor) -> Tensor:
    """Expert actions saturate near their bounds. After this fixed map they are closer to linear in the state."""
    return (actions * math.tanh(ATANH_SCALE)).atanh() / ATANH_SCALE


def decode_actions(outputs: Tensor) -> Tensor:
    return ((outputs * ATANH_SCALE).tanh() / math.tanh(ATANH_SCALE)).clamp(-1, 1)


def predict_least_squares(states: Tensor, actions: Tensor) -> Tensor:
    """Fit the K actions linearly, and predict at the Q states. For whitened states this is one weighted sum."""
    K = actions.size(1)
    return (1 + states[:, K:] @ states[:, :K].mT) @ actions / K


def sample_regression_task(episodes: Episodes, normalizer: Normalizer, B: int, K: int) -> tuple[Tensor, Tensor]:
    """Return K + Q whitened training states, and the actions of a random, noisy linear controller at the first K."""
    index = NeighborIndex(episodes, normalizer, torch.randint(len(episodes), (4096,)))
    centers = torch.arange(B) % len(index.states)
    neighbors, _ = index.find_neighbors(index.states[centers], K)
    states, D, A = whiten_states(neighbors, neighbors[:, :0]), neighbors.size(2), index.actions.size(1)
    query_std = 0.4 * 12 ** (torch.rand(B, QUERY_COUNT, 1) ** 3)  # 0.4 to 4.8, mostly low; a stumble is far out
    queries = query_std * torch.randn(B, QUERY_COUNT, K) @ states / K**0.5
    feedback, noise = states @ torch.randn(B, D, A) / D**0.5, 1.5 * torch.rand(B, 1, 1) * torch.randn(B, K, A)
    gain = 0.04 * 12 ** torch.rand(B, 1, A)  # log-uniform, 0.04 to 0.48
    return torch.cat([states, queries], dim=1), index.actions[centers, None] + gain * (feedback + noise)


def compute_auxiliary_loss(model: RetrievalTransformer, states: Tensor, actions: Tensor) -> Tensor:
    # The target is the fit. The best estimate of the controller's own action has weaker feedback, and the robot falls.
    errors = model.predict_from_neighbors(states, actions) - predict_least_squares(states, actions).clamp(-2, 2)
    return errors.abs().mean()  # with a squared error, the farthest queries dominate the gradient


class Retriever:
    def __init__(self, model: RetrievalTransformer, index: NeighborIndex) -> None:
        self.model, self.index = model, index

    def predict_actions(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action for each normalized state, and whether a neighbor is near enough to use it."""
        neighbors, actions = self.index.find_neighbors(states, self.model.neighbor_count)
        is_near = (neighbors - states[:, None]).square().mean(2).amin(1) < MAX_NEIGHBOR_DISTANCE**2
        outputs = self.regress_actions(whiten_states(neighbors, states[:, None]), encode_actions(actions))
        return decode_actions(outputs[:, 0]), is_near

    def regress_actions(self, states: Tensor, actions: Tensor) -> Tensor:
        device = self.model.embed_neighbor.weight.device
        return self.model.predict_from_neighbors(states.to(device), actions.to(device)).cpu()
