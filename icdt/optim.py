"""Muon and weight averaging, which the recipes other than `paper` use."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Momentum with an orthogonalized update (Jordan et al. 2024), which needs far fewer steps than AdamW.

    torch.optim.Muon processes one matrix at a time, always in bf16. This one batches equal shapes, in any dtype.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            gradients = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"]])
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - MOMENTUM)
            update = orthogonalize_matrices(gradients.lerp_(state["momentum"], MOMENTUM).to(self.dtype))  # Nesterov
            # This scale gives the update the magnitude of AdamW's, so that one learning rate serves both.
            update = update.float().mul_(0.2 * max(update.shape[1:]) ** 0.5 * group["lr"])
            torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(group["params"], update.unbind())


def orthogonalize_matrices(x: Tensor) -> Tensor:
    """Move the singular values of each matrix in `x` towards 1, by five Newton-Schulz iterations."""
    if x.size(1) > x.size(2):
        return orthogonalize_matrices(x.mT.contiguous()).mT.contiguous()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


@torch.no_grad()
def update_weight_average(average: nn.Module, model: nn.Module, step: int, exponent: int) -> None:
    """Add `model` after `step` updates to a running average in which update t has a weight of about t ** exponent."""
    torch._foreach_lerp_([*average.parameters()], [*model.parameters()], (exponent + 1) / (exponent + step))
    for target, source in zip(average.buffers(), model.buffers(), strict=True):
        target.copy_(source)
