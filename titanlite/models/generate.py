"""Generating tokens one at a time, with a KV cache."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from titanlite.models.decoder import Decoder

# A long prompt is read in pieces, so that the attention mask stays small.
PROMPT_PIECE = 512


@dataclass(frozen=True)
class Sampling:
    """With nothing set, or a temperature of 0, the likeliest token is taken."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def pick(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return int(logits.argmax())
        logits, tokens = logits.cpu().double().sort(descending=True)
        probabilities = (logits[: self.top_k] / (self.temperature or 1)).softmax(0)
        if self.top_p is not None:
            probabilities[1:][probabilities.cumsum(0)[:-1] >= self.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])


class CachedAttention:
    """One layer's attention, which caches the keys and values of every token that it is given."""

    def __init__(self, window: int | None):
        self._window = window
        self.length = 0
        self._cache: torch.Tensor | None = None  # [keys and values, 1, heads, tokens, head size]

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """`q`, `k` and `v` are each `[new tokens, heads, head size]`."""
        start, stop = self.length, self.length + len(q)
        new = torch.stack([k, v]).transpose(1, 2)[:, None]
        if self._cache is None:
            self._cache = new[..., :0, :]
        if stop > self._cache.shape[3]:
            self._cache = F.pad(self._cache, (0, 0, 0, stop))  # Double it, to copy it seldom.
        self._cache[..., start:stop, :] = new
        self.length = stop

        window = self._window or stop
        first = max(0, start + 1 - window)
        keys, values = self._cache[..., first:stop, :]
        visible = None
        if len(q) > 1:
            positions = torch.arange(first, stop, device=q.device)
            distance = positions[start - first :, None] - positions
            visible = (distance >= 0) & (distance < window)
        queries = q.transpose(0, 1)[None]
        out = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return out[0].transpose(0, 1)


@torch.no_grad()
def generate(
    decoder: "Decoder",
    windows: list[int | None],
    prompt: list[int],
    stop_ids: Collection[int],
    sampling: Sampling,
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`, until a stop token, which is not yielded.

    A model with learned positions also stops when it has used them all.
    """
    attentions = [CachedAttention(window) for window in windows]
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    unread = prompt
    while attentions[0].length + len(unread) <= (
        decoder.architecture.learned_positions or math.inf
    ):
        token = sampling.pick(decoder.logits(_read(decoder, unread, attentions))[0], generator)
        if token in stop_ids:
            return
        yield token
        unread = [token]


@torch.no_grad()
def scores(decoder: "Decoder", ids: list[int]) -> torch.Tensor:
    """The score head's outputs for one example."""
    attentions = [CachedAttention(window) for window in decoder.architecture.windows]
    return decoder.scores(_read(decoder, ids, attentions))[0]


def _read(decoder: "Decoder", ids: list[int], attentions: list[CachedAttention]) -> torch.Tensor:
    """Add the tokens to the caches, and return the last one's hidden state as `[1, width]`."""
    device = next(decoder.parameters()).device
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would plan anew for every length.
    for piece in torch.tensor(ids, device=device).split(PROMPT_PIECE):
        positions = torch.arange(len(piece), device=device) + attentions[0].length
        hidden = decoder.model(piece, positions, attentions)
    return hidden[-1:]
