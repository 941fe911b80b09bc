"""What we take from neuronx-distributed: its groups, collectives, ZeRO-1 and flash attention.

Its layers, LoRA and loss are not used: the one model runs on top of its collectives.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.config.resolved import Parallelism
from titanlite.models.tensor_parallel import TensorParallel
from titanlite.parallel.mesh import Mesh

os.environ.setdefault("NXD_LOG_LEVEL", "error")  # It logs a great deal, to standard output.
# It imports Transformers if it can, for features that we do not use, and fails on version 5.
_hidden = sys.modules.setdefault("transformers", None) is None  # type: ignore[arg-type]
try:
    import neuronx_distributed as nxd
    from neuronx_distributed.kernels.flash_attn import nki_flash_attn_func
    from neuronx_distributed.parallel_layers import mappings, parallel_state
finally:
    if _hidden:
        del sys.modules["transformers"]


class LibraryTensorParallel(TensorParallel):
    def all_gather(self, x: Tensor) -> Tensor:
        return mappings.gather_from_sequence_parallel_region(x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return mappings.reduce_scatter_to_sequence_parallel_region(x)

    def sum_copies(self, x: Tensor, copies: int) -> Tensor:
        # The chips' links allow few kinds of process group, so all-reduce over the whole TP group.
        # Each set of ranks that holds the same weight uses its own row of the tensor.
        mine = torch.arange(self.degree // copies) == self.rank // copies
        row = mine[:, None].to(x.dtype).to(x.device)
        return (mappings.reduce_from_tensor_model_parallel_region(row * x) * row).sum(0)


class LibraryMesh(Mesh):
    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x


def library_mesh(layout: Parallelism, cores_per_rank: int) -> Mesh:
    """Let the library assign the groups. For some degrees, its TP ranks are not consecutive."""
    degree = layout.tensor_parallel_degree
    parallel_state.destroy_model_parallel()  # An earlier job in this process may have set it up.
    parallel_state.initialize_model_parallel(degree, lnc_size=cores_per_rank)
    tp = LibraryTensorParallel(parallel_state.get_tensor_model_parallel_rank(), degree)
    shards = parallel_state.get_data_parallel_size()
    return LibraryMesh(tp, 1, shards, parallel_state.get_data_parallel_rank())


def library_zero(weights: Sequence[Tensor]) -> Any:
    """The library's ZeRO-1, with its groups and its safe bucket sizes."""
    float32 = ("use_master_weights", "use_fp32_grad_acc", "use_master_weights_in_ckpt")
    config = {
        "optimizer_config": {"zero_one_enabled": True, "grad_clipping": False},
        "mixed_precision_config": dict.fromkeys(float32, True),
    }
    return nxd.initialize_parallel_optimizer(config, torch.optim.SGD, weights).optimizer


class Flash:
    """The chip's fused causal attention over whole sequences. It cannot separate examples."""

    def __init__(self, seq_len: int, cores_per_rank: int) -> None:
        self.seq_len, self.cores = seq_len, cores_per_rank

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = q.shape[1]
        k, v = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in (k, v))
        # In as [batch, heads, head size, tokens]; out as [batch, heads, tokens, head size].
        q, k, v = (t.unflatten(0, (-1, self.seq_len)).permute(0, 2, 3, 1) for t in (q, k, v))
        out = nki_flash_attn_func(q, k, v, lnc=1 if heads % self.cores else self.cores)
        return out.transpose(1, 2).flatten(0, 1)
