"""AdamW in one fused pass, which also averages and clips the gradient or skips the step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from titanlite.config.resolved import Optimizer
from titanlite.models.shard import Shard


class AdamW:
    """An update rule has `state`, by weight name and then by kind, and `step`."""

    def __init__(self, settings: Optimizer, weights: dict[str, Shard]) -> None:
        self.settings = settings
        self.state = {
            name: {kind: torch.zeros_like(shard.local) for kind in ("exp_avg", "exp_avg_sq")}
            for name, shard in weights.items()
        }

    def step(
        self,
        weights: dict[str, Shard],
        grads: dict[str, Tensor],
        lr: float,
        divisor: Tensor,
        skip: Tensor,
        count: Tensor,
    ) -> None:
        """Update by `grads / divisor`, unless `skip`. This is update number `count`, from 1."""
        names = [name for name in self.state if grads[name].numel()]
        if not names:
            return
        if not (count.is_cpu or count.is_cuda):
            rate = torch.tensor([lr]).to(count.device)  # As a number, it could be compiled in.
            factors = _factors(self.settings, rate, divisor, count)
            for name in names:
                moments = self.state[name].values()
                _update(self.settings, factors, skip, weights[name].local, grads[name], *moments)
            return
        # What torch.optim.AdamW(fused=True) calls, without its per-weight step counters.
        torch._fused_adamw_(
            [weights[name].local for name in names],
            [grads[name] for name in names],
            [self.state[name]["exp_avg"] for name in names],
            [self.state[name]["exp_avg_sq"] for name in names],
            [],
            [count] * len(names),
            lr=lr,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            weight_decay=self.settings.weight_decay,
            eps=self.settings.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
            found_inf=skip.float(),
        )

    def step_in_one_pass(
        self,
        compiler: Callable[[Any], Any],
        weights: dict[str, Shard],
        grads: dict[str, Tensor],
        casts: dict[str, Tensor],
        lr: float,
        divisor: Tensor,
        skip: Tensor,
        count: Tensor,
    ) -> None:
        """As `step`, in one compiled kernel for each weight. That kernel also zeroes the gradient
        and renews the weight's copy in `casts`, which saves a fifth of the memory traffic."""
        update = compiler(_update_and_renew)
        factors = _factors(self.settings, torch.full_like(count, lr), divisor, count)
        for name, moments in self.state.items():
            tensors = [weights[name].local, grads[name], *moments.values()]
            tensors += [casts[name]] if casts else []
            # Flat and detached, weights of one size share a graph.
            update(self.settings, factors, skip, *(each.view(-1).detach() for each in tensors))


def _factors(settings: Optimizer, lr: Tensor, divisor: Tensor, count: Tensor) -> list[Tensor]:
    """The numbers that change from step to step: the last two correct the moments' bias."""
    return [lr, divisor, 1 - settings.beta1**count, 1 - settings.beta2**count]


def _update(
    settings: Optimizer,
    factors: list[Tensor],
    skip: Tensor,
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
) -> None:
    """AdamW in plain operators, for a compiler to fuse."""
    lr, divisor, mean_bias, square_bias = factors
    grad = grad / divisor
    new_mean = settings.beta1 * mean + (1 - settings.beta1) * grad
    new_square = settings.beta2 * square + (1 - settings.beta2) * grad * grad
    update = new_mean / mean_bias / ((new_square / square_bias).sqrt() + settings.eps)
    new_weight = weight - lr * (update + settings.weight_decay * weight)
    for old, new in ((mean, new_mean), (square, new_square), (weight, new_weight)):
        old.copy_(torch.where(skip, old, new))


def _update_and_renew(
    settings: Optimizer,
    factors: list[Tensor],
    skip: Tensor,
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    cast: Tensor | None = None,
) -> None:
    _update(settings, factors, skip, weight, grad, mean, square)
    grad.zero_()
    if cast is not None:
        cast.copy_(weight)
