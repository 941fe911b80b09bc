"""The `float8` converter: which projections multiply in float8. The head never does."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.kernels import float8
from titanlite.models.decoder import Decoder
from titanlite.models.modules import Matrix

log = logging.getLogger(__name__)


def convert(model: Decoder, job: Job, device: torch.device) -> list[Matrix]:
    """Mark the projections that will multiply in float8, and return them."""
    formats = float8.find_formats(device) if device.type in ("cpu", "cuda") else None
    if formats is None:
        raise JobError(
            f"model.converters asks for float8, which this {device.type} device cannot multiply. "
            "It takes an RTX 40 series card, an H100, an MI300X or newer. Remove the converter."
        )
    if job.training.seq_len % float8.MULTIPLE:
        raise JobError(f"float8 needs a training.seq_len that is a multiple of {float8.MULTIPLE}.")
    converted, unfit = [], set()
    for name, matrix in model.model.layers.named_modules(prefix="model.layers"):
        filtered = any(part in name for part in job.quantize.linear.float8.filter_fqns)
        if filtered or not isinstance(matrix, Matrix):
            continue
        if any(size % float8.MULTIPLE for size in matrix.weight.shape):
            unfit.add(name.rpartition(".")[2])
        else:
            matrix.float8 = formats
            converted.append(matrix)
    if unfit:
        names = ", ".join(sorted(unfit))
        log.warning("These are not in float8, as their sizes are not multiples of 16: %s.", names)
    if device.type == "cuda":
        _fuse_longer_expressions()
    return converted


def _fuse_longer_expressions() -> None:
    """Scales lengthen each expression. Past these limits the compiler writes its value to memory,
    often in float32, where computing it twice in one kernel is cheaper."""
    from torch._inductor import config

    config.realize_opcount_threshold = 100
    config.realize_reads_threshold = 8
    config.realize_acc_reads_threshold = 16


def quantize_weights(
    matrices: list[Matrix], quantize: Callable[[Tensor, torch.dtype], float8.Quantized]
) -> None:
    """Cast each weight that has changed, so that no micro-batch has to.

    A frozen weight is cast once, and its original is freed. Do not call this under FSDP2, where a
    weight is whole only while its block runs.
    """
    for matrix in matrices:
        frozen = not matrix.weight.requires_grad
        if matrix.float8 and not (frozen and matrix.quantized):
            matrix.quantized = quantize(matrix.weight.detach(), matrix.float8.values)
            if frozen:
                matrix.weight.data = matrix.weight.new_empty(0, 0)
