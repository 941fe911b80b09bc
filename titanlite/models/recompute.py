"""Recomputing and compiling the blocks, applied from outside the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite.config.schema import ActivationCheckpoint
from titanlite.models.decoder import Decoder
from titanlite.models.modules import Module

Forward = Callable[..., Tensor]

# The operators whose results `selective_ac_option = "op"` keeps, by a part of their name. With
# `amax` it keeps float8's scales, which are one number for each token and take a pass to find.
COSTLY = ("product", "attention", "reduce_scatter", "amax")


def recompute_all(block: Module, *inputs: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        return checkpoint(Module.forward, block, *inputs, use_reentrant=False)
    # Without a policy, torch 2.10 and 2.11 keep whatever an autograd.Function computes.
    return checkpoint(Module.forward, block, *inputs, use_reentrant=False, context_fn=_keep_nothing)


def recompute_cheap(block: Module, *inputs: Any) -> Tensor:
    return checkpoint(Module.forward, block, *inputs, use_reentrant=False, context_fn=_keep_costly)


def _keep_nothing() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


def _keep_costly() -> Any:
    return create_selective_checkpoint_contexts(_policy)


def _policy(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    costly = any(part in operator.__name__ for part in COSTLY)
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def wrap_blocks(
    model: Decoder,
    settings: ActivationCheckpoint,
    compiler: Callable[[Forward], Forward] | None,
    recompute: Forward = recompute_all,
) -> None:
    """Replace each block's `forward`. FSDP2's hooks stay outside, and blocks share their graphs."""
    recomputed = settings.recomputed_blocks(len(model.model.layers))
    otherwise: Forward = recompute_cheap if settings.by_operator else Module.forward
    for index, block in enumerate(model.model.layers):
        forward = recompute if index in recomputed else otherwise
        block.forward = partial(compiler(forward) if compiler else forward, block)
    if compiler or recompute is not recompute_all:
        # Behind a frozen embedding the first block would need a graph of its own, and reentrant
        # recomputation would skip its backward pass.
        model.model.embed_tokens.register_forward_hook(_needing_gradient)


def _needing_gradient(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_() if torch.is_grad_enabled() else output
