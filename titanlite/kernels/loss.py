"""The head and its cross-entropy, a chunk of tokens at a time, so that full logits never exist."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from titanlite.kernels.matmul import gradient_sum, sum_of_products, weight_gradient

Gather = Callable[[Tensor], Tensor]

# Subtracting this from a logit makes its probability zero. Trn1 can turn infinity into NaN.
VERY_LARGE = 1e30


def _alone(part: Tensor) -> Tensor:
    return part[None]


def _score_chunk(
    logits: Tensor, labels: Tensor, first_id: int, gather: Gather, training: bool
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its label is the likeliest token.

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
    log_total = (wide - top).exp_().sum(-1, keepdim=True).log() + top
    picked = wide.gather(1, index)[:, 0]
    parts = gather(torch.stack([top[:, 0], log_total[:, 0], torch.where(owned, picked, 0.0)]))
    log_total, target = parts[:, 1].logsumexp(0), parts[:, 2].sum(0)
    losses, hits = torch.where(trained, log_total - target, 0.0), target >= parts[:, 0].amax(0)
    if training:
        # The gradient is the softmax, less one at the label. A skipped token's is all zeros.
        softmax = wide.sub_(torch.where(trained, log_total, VERY_LARGE)[:, None]).exp_()
        at_label = -owned.float()[:, None]
        if compiling:  # A scatter would make the compiler write the softmax out in float32.
            ids = torch.arange(vocabulary, device=logits.device)
            logits.copy_(softmax + torch.where(ids == index, at_label, 0.0))
        else:
            logits.copy_(softmax.scatter_add_(1, index, at_label))
    return losses, hits


class CrossEntropy:
    """Takes the logits as factors, `sum(input @ weight.T)`, and skips labels below zero.

    Under tensor parallelism the weights are this rank's part of the vocabulary, which starts at
    `first_id`, and `gather` stacks a small tensor from every rank.
    """

    def __init__(self, chunk: int) -> None:
        self.chunk, self.score_chunk = chunk, _score_chunk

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
        return _Fused.apply(self, labels, first_id, gather, training, *inputs, *weights)


class _Fused(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        loss: CrossEntropy,
        labels: Tensor,
        first_id: int,
        gather: Gather,
        training: bool,
        *factors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        inputs, weights = factors[: len(factors) // 2], factors[len(factors) // 2 :]
        input_grads: list[list[Tensor]] = [[] for _ in inputs]
        weight_grads: list[Tensor | None] = [None for _ in weights]
        results = []
        for start in range(0, len(labels), loss.chunk):
            tokens = slice(start, start + loss.chunk)
            chunks = [x[tokens] for x in inputs]
            logits = sum_of_products(chunks, [weight.T for weight in weights])
            # Detached, a slice has no base, so the compiler does not specialize on its offset.
            chunk_labels = labels[tokens].detach()
            results.append(loss.score_chunk(logits, chunk_labels, first_id, gather, training))
            for i, (chunk, weight) in enumerate(zip(chunks, weights, strict=True)):
                if training:
                    input_grads[i].append(sum_of_products([logits], [weight]))
                if training and weight.requires_grad:
                    if (so_far := weight_grads[i]) is None:
                        weight_grads[i] = weight_gradient(logits, chunk, gradient_sum(weight))
                    else:
                        so_far.addmm_(logits.T, chunk)
            del logits
        if training:
            ctx.grads = [*map(torch.cat, input_grads), *weight_grads]
            ctx.added = any(gradient_sum(weight) is not None for weight in weights)
        losses, hits = map(torch.cat, zip(*results, strict=True))
        ctx.mark_non_differentiable(hits)
        return losses.sum(), hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _hits: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if ctx.added:  # A NaN reaches the other gradients, so that the step is skipped.
            unscaled = (scale == 1) | scale.isnan()
            torch._assert_async(unscaled, "The loss was scaled after its gradient was added.")
        return (None,) * 5 + tuple(None if grad is None else grad.mul_(scale) for grad in grads)
