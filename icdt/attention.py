"""The attention weights behind a policy's last action."""

from typing import NamedTuple

import numpy as np
import torch

from evaluate import Policy
from icdt import UserError
from model import STATE_OFFSET, TOKENS_PER_STEP, KVCache, concatenate_steps


class AttentionWeights(NamedTuple):
    weights: np.ndarray  # (episodes, layers, heads, tokens), from the newest state to each token of the context
    prompt_token_count: int  # the leading tokens that belong to a pinned prompt

    @property
    def prompt_share(self) -> np.ndarray:
        """(episodes, layers, heads)"""
        return self.weights[..., : self.prompt_token_count].sum(-1)


@torch.inference_mode()
def of_last_action(policy: Policy) -> AttentionWeights:
    """Call this after `policy.act`. It repeats that step's forward pass, and does not change the policy."""
    if policy.mode != "exact" or policy.retriever:
        raise UserError("attention weights need a working exact cache, and an arm other than retrieve")
    if policy.timestep == 0:
        raise UserError("there are no attention weights before the first action: call act() first")
    context = concatenate_steps(policy.window.prompt, policy.window.history)
    token_count = TOKENS_PER_STEP * context.states.size(1)
    policy.run.model(context, cache=(cache := KVCache(0, token_count)))
    if not cache.attention_weights:
        raise UserError("the model in model.py does not store cache.attention_weights")
    newest_state = token_count - TOKENS_PER_STEP + STATE_OFFSET
    layers = [weights[:, :, newest_state, : newest_state + 1].float() for weights in cache.attention_weights.values()]
    weights = torch.stack(layers, dim=1)
    return AttentionWeights((weights / weights.sum(-1, keepdim=True)).cpu().numpy(), policy.window.cache.pinned_count)
