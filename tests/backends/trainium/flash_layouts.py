"""Checks `Flash` through the library's own wrapper. Run it through `over_gloo`.

The two NKI kernels need a chip. Here plain PyTorch takes and gives the layouts that AWS documents.
"""

import torch
import torch.nn.functional as F

from titanlite.backends.trainium import library
from titanlite.kernels.attention import EqualLengths


def attend(q, k, v):
    """From `[batch, heads, head size, tokens]` to `[batch, heads, tokens, head size]`."""
    assert q.shape == k.shape == v.shape
    return F.scaled_dot_product_attention(q.mT, k.mT, v.mT, is_causal=True)


def forward(q, k, v, _seed, **_settings):
    return attend(q, k, v), torch.zeros(1)


def backward(q, k, v, _out, grad, _lse, _seed, **_settings):
    return torch.autograd.functional.vjp(attend, (q, k, v), grad.mT)[1]


if __name__ == "__main__":
    batch, seq_len, heads = 2, 2048, 4
    kernels = {(batch, heads): forward}, {(batch, heads): backward}, None
    library.nxd.kernels.flash_attn.get_flash_attn_kernels = lambda _sharded: kernels
    inputs = [torch.randn(batch * seq_len, n, 8, requires_grad=True) for n in (heads, 2, 2)]
    ours, theirs = library.Flash(seq_len, 1)(*inputs), EqualLengths(seq_len)(*inputs)
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (ours, theirs)))
