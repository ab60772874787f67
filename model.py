"""The Decision Transformer: a causal transformer over interleaved return, state and action tokens.

This is the official model without its unused weights:
- each token type has its own linear embedding, and the episode timestep replaces a position embedding;
- the blocks are pre-LayerNorm GPT-2 blocks with ReLU;
- the action is the tanh of a linear layer, read at the state token.

B is the batch size, T counts steps, and C is the embedding dimension. The token axis has length 3T.
Windows are padded on the right, where the causal mask already hides the padding from every other token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKEN_ORDER = ("return", "state", "action")
TOKENS_PER_STEP = len(TOKEN_ORDER)
STATE_OFFSET = TOKEN_ORDER.index("state")

# Values of `query_slice`: the tokens whose outputs are computed.
ALL_TOKENS = slice(None)
STATE_TOKENS = slice(STATE_OFFSET, None, TOKENS_PER_STEP)
LAST_STATE_TOKEN = slice(STATE_OFFSET - TOKENS_PER_STEP, None, TOKENS_PER_STEP)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A field added here becomes a flag of train.py, and is stored in the checkpoint."""

    context_length: int = 50  # in steps; the paper raises the official 20 to 50
    n_layer: int = 3
    n_head: int = 1
    n_embd: int = 128
    dropout: float = 0.1
    timestep_init_std: float = 1.0  # at torch's default of 1, timesteps dominate states for thousands of updates


class StepBatch(NamedTuple):
    """Windows of steps, normalized by data.Normalizer."""

    returns_to_go: Tensor  # (B, T, 1)
    states: Tensor  # (B, T, state_dim)
    actions: Tensor  # (B, T, action_dim)
    timesteps: Tensor  # (B, T) integers

    def select_steps(self, index: slice) -> "StepBatch":
        return StepBatch(*(x[:, index] for x in self))

    def select_rows(self, rows: Tensor) -> "StepBatch":
        return StepBatch(*(x[rows] for x in self))

    def to(self, device: torch.device) -> "StepBatch":
        return StepBatch(*(x.to(device) for x in self))


def concatenate_steps(*batches: StepBatch, dim: int = 1) -> StepBatch:
    return StepBatch(*(torch.cat(tensors, dim) for tensors in zip(*batches, strict=True)))


class KVCache:
    """Keys and values of earlier tokens. The first `pinned_count` slots are kept, and the others are a ring buffer."""

    def __init__(self, pinned_count: int, capacity: int) -> None:
        self.pinned_count, self.capacity = pinned_count, capacity
        self.length = 0  # tokens seen so far; lowering it discards the newest
        self.positions = torch.zeros(pinned_count + capacity, dtype=torch.int64)  # of the token in each slot
        self.buffers: dict[int, Tensor] = {}  # by layer: keys and values, (2, B, n_head, slots, C / n_head)
        self.attention_weights: dict[int, Tensor] = {}  # by layer, from the last call, for icdt/attention.py

    def allocate_slots(self, token_count: int) -> Tensor:
        """Choose the slots of the next tokens. Return the causal mask: True where a slot holds a later token."""
        positions = torch.arange(self.length, self.length + token_count)
        self.slots: Tensor | slice = slice(self.length, self.length + token_count)
        if self.length + token_count > len(self.positions):  # overwrite the oldest tokens that are not pinned
            self.slots = self.pinned_count + (positions - self.pinned_count) % self.capacity
        self.positions[self.slots] = positions
        self.length += token_count
        return self.positions[: self.length] > positions[:, None]

    def update(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the keys and values of the new tokens, and return those of all tokens."""
        if layer_index not in self.buffers:
            self.buffers[layer_index] = k.new_zeros(2, *k.shape[:2], len(self.positions), k.size(3))
        keys, values = self.buffers[layer_index]
        keys[:, :, self.slots], values[:, :, self.slots] = k, v
        return keys[:, :, : self.length], values[:, :, : self.length]

    def select_rows(self, rows: Tensor) -> None:
        self.buffers = {layer_index: buffer[:, rows] for layer_index, buffer in self.buffers.items()}


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """F.dropout, whose one random draw per element takes longer on a CPU than the matrix products."""
    if p == 0 or not training or not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, p, training)
    # Each 64-bit draw is split into four 16-bit numbers, which still gives p to within 1e-5.
    words = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    mask = draws.ge_(round(p * 2**16) - 2**15).to(x.dtype)
    return x * mask.mul_(1 / (1 - p))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer_index: int) -> None:
        super().__init__()
        self.n_head, self.dropout, self.layer_index = config.n_head, config.dropout, layer_index
        self.query, self.key, self.value, self.out = (nn.Linear(config.n_embd, config.n_embd) for _ in range(4))

    def forward(self, x: Tensor, mask: Tensor, query_slice: slice, cache: KVCache | None) -> Tensor:
        q, k, v = self.query(x[:, query_slice].contiguous()), self.key(x), self.value(x)
        q, k, v = (y.unflatten(2, (self.n_head, -1)).transpose(1, 2) for y in (q, k, v))  # (B, n_head, tokens, -1)
        if cache is not None:
            k, v = cache.update(self.layer_index, k, v)
        scores = torch.add(mask[query_slice], q @ k.mT, alpha=q.size(-1) ** -0.5)  # (B, n_head, queries, keys)
        weights = scores.softmax(dim=-1)
        if cache is not None:
            cache.attention_weights[self.layer_index] = weights
        y = dropout(weights, self.dropout, self.training) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.activation = nn.ReLU(inplace=True)
        self.down = nn.Linear(self.up.out_features, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x.flatten(0, 1)))).view_as(x)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer_index: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attention_norm, self.attention = nn.LayerNorm(config.n_embd), Attention(config, layer_index)
        self.mlp_norm, self.mlp = nn.LayerNorm(config.n_embd), MLP(config)
        for module in self.modules():  # GPT-2's initialization, which the official code applies in the blocks only
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, x: Tensor, mask: Tensor, query_slice: slice, cache: KVCache | None) -> Tensor:
        y = self.attention(self.attention_norm(x), mask, query_slice, cache)
        x = x[:, query_slice] + dropout(y, self.dropout, self.training)
        return x + dropout(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class DecisionTransformer(nn.Module):
    def __init__(self, config: ModelConfig, state_dim: int, action_dim: int, max_timestep: int = 1000) -> None:
        super().__init__()
        self.config, self.state_dim, self.action_dim, self.max_timestep = config, state_dim, action_dim, max_timestep
        self.compute_dtype = torch.float32  # of the blocks; embeddings stay fp32, as bf16 rounds 3591 to 3584
        C = config.n_embd
        self.embed_return = nn.Linear(1, C)
        self.embed_state = nn.Linear(state_dim, C)
        self.embed_action = nn.Linear(action_dim, C)
        self.embed_timestep = nn.Embedding(max_timestep, C)
        self.embed_timestep.weight.data *= config.timestep_init_std
        self.embed_norm = nn.LayerNorm(C)
        self.blocks = nn.ModuleList(Block(config, layer_index) for layer_index in range(config.n_layer))
        self.final_norm = nn.LayerNorm(C)
        self.head = nn.Linear(C, action_dim)

    def forward(self, steps: StepBatch, query_slice: slice | None = None, cache: KVCache | None = None) -> Tensor:
        """Return the action at every step, (B, T, action_dim), in [-1, 1].

        `model(steps)` defines the policy. The other arguments only save time, and callers use them only after
        comparing their output with that call: `query_slice` restricts the last block to those tokens, and `cache`
        holds the tokens before `steps`.
        """
        x = self.embed_steps(steps)
        if cache is not None:
            x = x[:, cache.length % TOKENS_PER_STEP :]  # the cache may end inside the first step
        if query_slice is None:
            return self.predict_actions(x, ALL_TOKENS, cache)[:, STATE_TOKENS]
        return self.predict_actions(x, query_slice, cache)

    def embed_steps(self, steps: StepBatch) -> Tensor:
        """Return the tokens R1 s1 a1 R2 s2 a2 ..., (B, 3T, C)."""
        time = self.embed_timestep(steps.timesteps)
        embeddings = {
            "return": self.embed_return(steps.returns_to_go),
            "state": self.embed_state(steps.states),
            "action": self.embed_action(steps.actions),
        }
        tokens = [self.embed_norm(embeddings[name] + time).to(self.compute_dtype) for name in TOKEN_ORDER]
        return torch.stack(tokens, dim=2).flatten(1, 2)

    def predict_actions(self, x: Tensor, query_slice: slice, cache: KVCache | None = None) -> Tensor:
        """Apply the blocks to the tokens `x`, and return the head's output at `query_slice`."""
        if cache is None:
            mask = x.new_full((x.size(1), x.size(1)), -torch.inf).triu(1)
        else:
            mask = torch.where(cache.allocate_slots(x.size(1)), -torch.inf, 0).to(x)
        x = dropout(x, self.config.dropout, self.training)
        with torch.autocast(x.device.type, torch.bfloat16, x.dtype == torch.bfloat16, cache_enabled=False):
            for block in self.blocks:
                x = block(x, mask, query_slice if block is self.blocks[-1] else ALL_TOKENS, cache)
        return self.head(self.final_norm(x.float())).tanh()
