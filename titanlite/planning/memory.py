"""Estimates one rank's peak memory. `benchmarks/memory.py` and `tests/null_gpu` check it.

The weights and the optimizer's state are always there. The rest peaks in one of a few phases of a
step: the loss, the backward pass of the last or the first block, the embedding's backward pass,
FSDP2's collectives for the embedding and the head, or the update. The largest phase counts.
"""

import math
from typing import NamedTuple

from titanlite.planning.workload import Strategy, Workload

GIB = 2**30
# How many logits exist at once. A GPU is fastest with few large matmuls, and a CPU with buffers
# that are small enough to reuse.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**29, "neuron": 2**26, "xla": 2**26}
# Masked attention takes 512 queries at a time. For each key and head it holds their float32
# scores, the softmax and its gradient.
MASKED_SCORE_BYTES = 512 * 3 * 4
# FSDP2 sends the float32 gradient of the embedding and the head from one buffer, which seldom fits
# in a gap of the allocator's. On the null GPU it added up to 0.9 GiB to what was reserved.
ROOT_GAP_BYTES = 0.7 * GIB
MUON_BYTES = 14  # Muon's working copies, for each value of the largest matrix.


class Phase(NamedTuple):
    """The bytes that one phase of a step needs, beyond the weights and the optimizer's state."""

    gradients: float
    activations: float
    working: float
    gathered: float
    """The unsharded weights and gradients that FSDP2 holds."""


class BlockBytes(NamedTuple):
    """One block's activations, in bytes for each token."""

    input: float
    kept: float
    """Kept for the backward pass when nothing is recomputed."""
    matmuls: float
    """Kept under `selective_ac_option = "op"`."""
    backward: float
    """Made by the backward pass, on top of what is kept."""


def loss_chunk(kind: str, tensor_degree: int, vocab_size: int) -> int:
    """How many tokens go through the head at a time."""
    return 2 ** int(math.log2(max(CHUNK_LOGITS[kind] * tensor_degree // vocab_size, 128)))


def estimate_memory(work: Workload, strategy: Strategy) -> dict[str, float]:
    """GiB by what they hold. Their sum is what the allocator must reserve."""
    size, shard = work.value_bytes, strategy.layout.shard
    whole, block, root = work.sizes(strategy.layout.tensor)
    fsdp = shard > 1 and work.hardware.kind != "xla"
    if fsdp:
        weights = (4 * whole.trained + size * whole.frozen) / shard
    else:  # In float32 and unsharded, a weight is its own master.
        weights = size * whole.all + 4 * whole.trained / shard * (size < 4 or shard > 1)
    if work.float8 and not fsdp:
        # A block's weights are held in two float8 layouts, which replace a frozen original.
        weights += 2 * (whole.all - root.all) - size * (whole.frozen - root.frozen)
    state = 8 * whole.trained
    if work.job.optimizer.name == "Muon":  # It has one moment where AdamW has two.
        state -= 4 * work.model.num_hidden_layers * block.trained
    phases = _phases(work, strategy, fsdp)
    peak = max(phases, key=sum)
    parts = {"weights": weights, "optimizer": state / shard, **peak._asdict(), "cached": 0.0}
    if fsdp and work.hardware.kind == "cuda":
        # Gradients are reduce-scattered on a stream of their own, so nothing else can reuse their
        # memory. From the second micro-batch, that stream also holds the root's new gradient.
        on_that_stream = 4 * (whole.trained + root.trained * (strategy.micro_batches > 1)) / shard
        reserved = on_that_stream + max(sum(phase) - phase.gradients for phase in phases)
        parts["cached"] = reserved - sum(peak) + min(4 * root.trained, ROOT_GAP_BYTES)
    return {name: amount / GIB for name, amount in parts.items()}


def _phases(work: Workload, strategy: Strategy, fsdp: bool) -> list[Phase]:
    job, model, size = work.job, work.model, work.value_bytes
    _, shard, tensor = strategy.layout
    whole, block, root = work.sizes(tensor)
    tokens, layers = strategy.micro_batch_size * job.training.seq_len, model.num_hidden_layers

    gradients = 4 * whole.trained / (shard if fsdp else 1)
    # FSDP2 allocates its gradients again in each step's first backward pass.
    early_gradients = 0 if fsdp and strategy.micro_batches == 1 else gradients
    # Without FSDP2, the kernels of a GPU and a CPU add a matrix's gradient straight to its sum.
    # Otherwise it first exists in the compute type.
    temporary = size * (fsdp or work.hardware.kind not in ("cuda", "cpu"))
    table_values = model.hidden_size * math.ceil(model.vocab_size / tensor) * (not job.lora.enabled)
    table = temporary * table_values
    # The head's gradient waits for the embedding's if they are one weight, or one FSDP2 unit.
    head = 0 if model.score_labels else table * (fsdp or model.tie_word_embeddings)
    # A CPU's matmul cannot add to a sum in place.
    head_in_loss = size * table_values if work.hardware.kind == "cpu" else table
    if model.score_labels:
        head_in_loss = 0

    each = _block_bytes(work, tensor)
    kept = each.matmuls if strategy.keeps_only_matmuls else each.kept
    recomputed = strategy.recomputed
    activations = tokens * (recomputed * each.input + (layers - recomputed) * kept)
    backward = tokens * (each.kept + each.backward) + head + temporary * block.trained / 3
    last = layers - 1
    redone = recomputed > last or last in job.activation_checkpoint.recomputed_blocks(layers)
    last_backward = backward - tokens * (each.input if redone else kept)

    gathered = sending = at_root = 0
    if fsdp:
        # While one block computes, the next is gathered and the last one's gradient is sent.
        never = job.parallelism.fsdp_reshard_after_forward == "never"
        gathered = size * (whole.all + block.all if never else root.all + 2 * block.all)
        sending = gathered + 4 * block.trained
        at_root = max(2 * size * root.all, (size + 4) * root.trained)
    update = 0
    if job.optimizer.name == "Muon" and not job.lora.enabled:
        update = MUON_BYTES * model.hidden_size * model.intermediate_size
    return [
        Phase(early_gradients, activations, head_in_loss + _loss_bytes(work, strategy), gathered),
        Phase(early_gradients, activations, last_backward, sending),
        Phase(gradients, 0, backward, sending),  # The first block's backward pass.
        Phase(gradients, 0, head + table * (1 + model.tie_word_embeddings), sending),
        Phase(gradients, 0, 0, at_root),
        Phase(gradients, 0, update, 0),
    ]


def _block_bytes(work: Workload, tensor: int) -> BlockBytes:
    model, lora, size = work.model, work.job.lora, work.value_bytes
    block, width, adapters = work.activations(tensor), model.hidden_size, lora.adapters
    residual = width / tensor  # Sequence parallelism.
    eager = not work.compiles("model")
    plain_cpu = eager and work.hardware.kind == "cpu"

    # A projection keeps its input if it, or its adapter, is trained.
    inputs, low_rank = block.inputs, 0
    if adapters:
        targets = work.adapted
        inputs = {names: values for names, values in inputs.items() if targets & set(names)}
        low_rank = adapters.rank * len(targets)
    dropout = bool(adapters and adapters.dropout)
    kept = sum(inputs.values()) * (size + dropout * (size if plain_cpu else 1))
    if ("o_proj",) in inputs and not (dropout or plain_cpu):  # Attention already keeps this tensor.
        kept -= size * block.queries

    # On a CPU a norm is a chain of float32 operators. It keeps two of their results if trained.
    kept += block.normalized * (4 * (2 - lora.enabled) if plain_cpu else size)
    outputs = size * (block.results + low_rank)
    kept += outputs + eager * size * block.activated  # The compiler recomputes the activation.
    # Without the compiler, `op` also keeps the results that the backward pass does not need.
    matmuls = outputs + size * (residual + 2 * width + (tensor > 1) * 2 * residual)
    if not eager:
        matmuls = outputs + size * 2 * residual
    backward = size * (2 * block.activated + residual)
    if work.hardware.kind in ("neuron", "xla") and work.job.data.isolate_documents:
        backward += MASKED_SCORE_BYTES * block.heads
    return BlockBytes(size * residual, kept, matmuls, backward)


def _loss_bytes(work: Workload, strategy: Strategy) -> float:
    model, size, tensor = work.model, work.value_bytes, strategy.layout.tensor
    tokens = strategy.micro_batch_size * work.job.training.seq_len
    if model.score_labels:  # The head reads a float32 copy of its input, which has a gradient.
        return tokens * (
            model.hidden_size * (size / tensor + size + 8) + 12 * len(model.score_labels)
        )
    chunk = min(tokens, loss_chunk(work.hardware.kind, tensor, model.vocab_size))
    logit = size if work.compiles("loss") else size + 4 * (1 + (size < 4))
    logits = chunk * model.vocab_size / tensor * logit
    # Also held: the last norm's input, the head's input, and that input's gradient, which exists
    # twice while its chunks are concatenated.
    hidden = tokens * size * model.hidden_size
    return hidden * (1 / tensor + 1) + max(logits + hidden * (1 - chunk / tokens), 2 * hidden)
