"""The head and its cross-entropy, a chunk of tokens at a time, so that full logits never exist."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.kernels.matmul import gradient_sum, sum_of_products, weight_gradient

Gather = Callable[[Tensor], Tensor]

# Subtracting this from a logit makes its probability zero. Trn1 can turn infinity into NaN.
VERY_LARGE = 1e30


class TokenScores(NamedTuple):
    """One value for each token. Only `log_probs` has a gradient."""

    log_probs: Tensor
    """Of the token's label, or 0 if it is skipped."""
    correct: Tensor
    """Whether the label is the likeliest token."""
    entropy: Tensor
    """Of the model's distribution over the next token."""


def _alone(part: Tensor) -> Tensor:
    return part[None]


def _score_chunk(
    logits: Tensor, labels: Tensor, first_id: int, gather: Gather, entropy: bool, training: bool
) -> list[Tensor]:
    """Each token's loss, whether its label is the likeliest token and, if asked, its entropy.

    In training, `logits` is overwritten with the gradient of the summed loss.
    """
    compiling = torch.compiler.is_compiling()
    if compiling:
        torch._dynamo.mark_static(logits, 1)  # Only a row of known length is read in vectors.
    vocabulary, wide = logits.shape[1], logits.float()
    trained, local = labels >= 0, labels - first_id
    owned = (local >= 0) & (local < vocabulary)
    index = local.clamp(0, vocabulary - 1)[:, None]

    top = wide.amax(-1, keepdim=True)  # Written this way, both sums compile to one pass.
    exps = (wide - top).exp_()
    total = exps.sum(-1, keepdim=True)
    picked = wide.gather(1, index)[:, 0]
    mine = [top[:, 0], (total.log() + top)[:, 0], torch.where(owned, picked, 0.0)]
    if entropy:  # The entropy is the log of the total, less the expected logit.
        mine.append(exps.mul_(wide).sum(-1) / total[:, 0])
    del exps
    parts = gather(torch.stack(mine))
    log_total, target = parts[:, 1].logsumexp(0), parts[:, 2].sum(0)
    results = [torch.where(trained, log_total - target, 0.0), target >= parts[:, 0].amax(0)]
    if entropy:
        results.append(log_total - ((parts[:, 1] - log_total).exp() * parts[:, 3]).sum(0))
    if training:
        # The gradient is the softmax, less one at the label. A skipped token's is all zeros.
        softmax = wide.sub_(torch.where(trained, log_total, VERY_LARGE)[:, None]).exp_()
        at_label = -owned.float()[:, None]
        if compiling:  # A scatter would make the compiler write the softmax out in float32.
            ids = torch.arange(vocabulary, device=logits.device)
            logits.copy_(softmax + torch.where(ids == index, at_label, 0.0))
        else:
            logits.copy_(softmax.scatter_add_(1, index, at_label))
    return results


class CrossEntropy:
    """Takes the logits as factors, `sum(input @ weight.T)`, and skips labels below zero.

    Under tensor parallelism the weights are this rank's part of the vocabulary, which starts at
    `first_id`, and `gather` stacks a small tensor from every rank.
    """

    def __init__(self, chunk: int) -> None:
        self.chunk, self.score_chunk = chunk, _score_chunk
        self.awaiting_backward = 0
        """How many losses have added to the head's gradient, and not yet been backpropagated."""

    def compile(self, compiler: Callable[[Any], Any]) -> None:
        """Fuse the passes over a chunk's logits. The loop over chunks stays in Python."""
        self.score_chunk = compiler(_score_chunk)

    def __call__(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        labels: Tensor,
        first_id: int = 0,
        gather: Gather = _alone,
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and for each token whether its label is the likeliest.

        A weight that has a `gradient_sum` gets its gradient now, so call `backward` on the loss as
        it is, or on a sum of it and other terms.
        """
        training = torch.is_grad_enabled()
        return _SummedLoss.apply(_Pass(self, labels, first_id, gather), training, *inputs, *weights)

    def log_probs(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        labels: Tensor,
        first_id: int = 0,
        gather: Gather = _alone,
    ) -> TokenScores:
        """Each label's log-probability, of which the loss may be any function."""
        scoring = _Pass(self, labels, first_id, gather, entropy=True)
        return TokenScores(*_LogProbs.apply(scoring, torch.is_grad_enabled(), *inputs, *weights))


class _Pass(NamedTuple):
    """One pass over the logits of some tokens."""

    kernel: CrossEntropy
    labels: Tensor
    first_id: int
    gather: Gather
    entropy: bool = False

    def run(
        self, factors: Sequence[Tensor], with_gradients: bool, scales: Tensor | None = None
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """What `_score_chunk` gives for each token, and each factor's gradient for the summed loss.

        With `scales`, the gradients are for the sum of each token's loss times its scale.
        """
        inputs, weights = factors[: len(factors) // 2], factors[len(factors) // 2 :]
        input_grads: list[list[Tensor]] = [[] for _ in inputs]
        weight_grads: list[Tensor | None] = [None for _ in weights]
        results = []
        for start in range(0, len(self.labels), self.kernel.chunk):
            tokens = slice(start, start + self.kernel.chunk)
            chunks = [x[tokens] for x in inputs]
            logits = sum_of_products(chunks, [weight.T for weight in weights])
            # Detached, a slice has no base, so the compiler does not specialize on its offset.
            where = self.labels[tokens].detach(), self.first_id, self.gather
            results.append(self.kernel.score_chunk(logits, *where, self.entropy, with_gradients))
            if scales is not None:
                logits.mul_(scales[tokens, None])
            for i, weight in enumerate(weights if with_gradients else []):
                input_grads[i].append(sum_of_products([logits], [weight]))
                if (so_far := weight_grads[i]) is not None:
                    so_far.addmm_(logits.T, chunks[i])
                elif weight.requires_grad:
                    weight_grads[i] = weight_gradient(logits, chunks[i], gradient_sum(weight))
            del logits
        per_token = [torch.cat(parts) for parts in zip(*results, strict=True)]
        return per_token, [*map(torch.cat, input_grads), *weight_grads] if with_gradients else []


class _LogProbs(torch.autograd.Function):
    """The backward pass brings a scale for each token. With frozen weights, the input gradients
    from the forward pass only need scaling. Otherwise the logits are computed again."""

    @staticmethod
    def forward(
        ctx: Any, scoring: _Pass, training: bool, *factors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        frozen = not any(weight.requires_grad for weight in factors[len(factors) // 2 :])
        (losses, hits, entropy), ctx.grads = scoring.run(factors, training and frozen)
        ctx.scoring, ctx.factors = scoring._replace(entropy=False), None if frozen else factors
        ctx.mark_non_differentiable(hits, entropy)
        return -losses, hits, entropy

    @staticmethod
    def backward(ctx: Any, scales: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grads, factors), ctx.grads, ctx.factors = (ctx.grads, ctx.factors), None, None
        if factors is not None:
            return None, None, *ctx.scoring.run(factors, True, -scales)[1]
        return None, None, *(None if g is None else g.mul_(-scales[:, None]) for g in grads)


class _SummedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, scoring: _Pass, training: bool, *factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        (losses, hits), ctx.grads = scoring.run(factors, with_gradients=training)
        ctx.added = any(gradient_sum(factor) is not None for factor in factors)
        ctx.kernel = scoring.kernel
        ctx.kernel.awaiting_backward += training and ctx.added
        ctx.mark_non_differentiable(hits)
        return losses.sum(), hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _hits: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if ctx.added:  # A NaN reaches the other gradients, so that the step is skipped.
            ctx.kernel.awaiting_backward -= 1
            unscaled = (scale == 1) | scale.isnan()
            torch._assert_async(unscaled, "The loss was scaled after its gradient was added.")
        return None, None, *(None if grad is None else grad.mul_(scale) for grad in grads)
