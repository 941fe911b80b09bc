"""One rank's memory at the peak of a step, by part. `benchmarks/memory.py` checks it.

The peak is at one of a few moments: in the loss, in the backward pass of the last or the first
block, or where the embedding is gathered or gets its gradient.
"""

import math
from typing import NamedTuple

from titanlite.config.schema import PROJECTIONS
from titanlite.planning.workload import Strategy, Workload

GIB = 2**30
# The logits that exist at once. A GPU wants few, large matmuls; a CPU, memory that it can reuse.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**29, "neuron": 2**26, "xla": 2**26}
# For each key and head: a band of 512 queries' float32 scores, their softmax and its gradient.
MASKED_SCORE_BYTES = 512 * 3 * 4


class Moment(NamedTuple):
    """The bytes that come and go within a step."""

    gradients: float
    activations: float
    working: float
    gathered: float
    """FSDP2's whole weights and gradients."""


class BlockBytes(NamedTuple):
    """Of one block, for each token."""

    input: float
    kept: float
    """For the backward pass, with no recomputation."""
    matmuls: float
    """Kept under `selective_ac_option = "op"`."""
    backward: float
    """Made by the backward pass, on top of what is kept."""


def loss_chunk(kind: str, tensor_degree: int, vocab_size: int) -> int:
    """The tokens whose logits exist at once."""
    return 2 ** int(math.log2(max(CHUNK_LOGITS[kind] * tensor_degree // vocab_size, 128)))


def estimate_memory(work: Workload, strategy: Strategy) -> dict[str, float]:
    """GiB by part."""
    size, shard = work.value_bytes, strategy.layout.shard
    whole, block, _ = work.sizes(strategy.layout.tensor)
    fsdp = shard > 1 and work.hardware.kind != "xla"
    if fsdp:
        weights = (4 * whole.trained + size * whole.frozen) / shard
    else:  # In float32 and unsharded, a weight is its own master.
        weights = size * whole.all + 4 * whole.trained / shard * (size < 4 or shard > 1)
    state = 8 * whole.trained
    if work.job.optimizer.name == "Muon":  # One moment in place of two.
        state -= 4 * work.model.num_hidden_layers * block.trained
    peak = max(_moments(work, strategy, fsdp), key=sum)
    parts = {"weights": weights, "optimizer": state / shard, **peak._asdict()}
    return {name: amount / GIB for name, amount in parts.items()}


def _moments(work: Workload, strategy: Strategy, fsdp: bool) -> list[Moment]:
    job, model, size = work.job, work.model, work.value_bytes
    _, shard, tensor = strategy.layout
    whole, block, root = work.sizes(tensor)
    tokens, layers = strategy.micro_batch_size * job.training.seq_len, model.num_hidden_layers

    gradients = 4 * whole.trained / (shard if fsdp else 1)
    # FSDP2 makes its gradients anew in each step's first backward pass.
    early_gradients = 0 if fsdp and strategy.micro_batches == 1 else gradients
    table = size * model.hidden_size * math.ceil(model.vocab_size / tensor) * (not job.lora.enabled)
    # The head's gradient waits for the embedding's if they are one weight, or one FSDP2 unit.
    head = table * (fsdp or model.tie_word_embeddings)

    each = _block_bytes(work, tensor)
    kept = each.matmuls if strategy.keeps_only_matmuls else each.kept
    activations = tokens * (
        strategy.recomputed * each.input + (layers - strategy.recomputed) * kept
    )
    backward = tokens * (each.kept + each.backward) + head + size * block.trained / 3
    last = layers - 1
    redone = strategy.recomputed > last or last in job.activation_checkpoint.recomputed_blocks(
        layers
    )
    last_backward = backward - tokens * (each.input if redone else kept)

    gathered = sending = at_root = 0
    if fsdp:
        # One block computes while the next arrives, and the gradient of the one before leaves.
        never = job.parallelism.fsdp_reshard_after_forward == "never"
        gathered = size * (whole.all + block.all if never else root.all + 2 * block.all)
        sending = gathered + 4 * block.trained
        at_root = max(2 * size * (root.all + block.all), (size + 4) * root.trained)
    return [
        Moment(early_gradients, activations, table + _loss_bytes(work, strategy), gathered),
        Moment(early_gradients, activations, last_backward, sending),
        Moment(gradients, 0, backward, sending),
        Moment(gradients, 0, head + table * (1 + model.tie_word_embeddings), sending),
        Moment(gradients, 0, 0, at_root),
    ]


def _block_bytes(work: Workload, tensor: int) -> BlockBytes:
    model, lora, size = work.model, work.job.lora, work.value_bytes
    width, ffn = model.hidden_size, model.intermediate_size / tensor
    queries = model.num_attention_heads * model.head_dim / tensor
    keys = max(model.num_key_value_heads / tensor, 1) * model.head_dim
    residual = width / tensor  # Sequence parallelism.
    eager = not work.compiles("model")
    plain_cpu = eager and work.hardware.kind == "cpu"

    # A projection keeps its input if it, or its adapter, is trained.
    inputs = {("q", "k", "v"): width, ("o",): queries, ("gate", "up"): width, ("down",): ffn}
    targets = {
        target.rpartition(".")[2].removesuffix("_proj") for target in lora.targets or PROJECTIONS
    }
    if lora.enabled:
        inputs = {names: values for names, values in inputs.items() if targets & set(names)}
    dropout = bool(lora.enabled and lora.dropout)
    kept = sum(inputs.values()) * (size + dropout * (size if plain_cpu else 1))
    if ("o",) in inputs and not (dropout or plain_cpu):  # Attention keeps that very tensor.
        kept -= size * queries

    # A CPU's norm is a chain of float32 operators, and a trained one keeps two of their results.
    normed = 2 * residual + model.qk_norm * (queries + keys)
    kept += normed * (4 * (2 - lora.enabled) if plain_cpu else size)
    outputs = size * (2 * queries + 2 * keys + 2 * ffn + (lora.rank or 0) * len(targets))
    kept += outputs + eager * size * ffn  # The compiler recomputes SiLU.
    # Without the compiler, what `op` keeps is kept whether or not the backward pass needs it.
    matmuls = outputs + size * (residual + 2 * width + (tensor > 1) * 2 * residual)
    if not eager:
        matmuls = outputs + size * 2 * residual
    backward = size * (2 * ffn + residual)
    if work.hardware.kind in ("neuron", "xla") and work.job.data.isolate_documents:
        backward += MASKED_SCORE_BYTES * queries / model.head_dim
    return BlockBytes(size * residual, kept, matmuls, backward)


def _loss_bytes(work: Workload, strategy: Strategy) -> float:
    model, size, tensor = work.model, work.value_bytes, strategy.layout.tensor
    tokens = strategy.micro_batch_size * work.job.training.seq_len
    chunk = min(tokens, loss_chunk(work.hardware.kind, tensor, model.vocab_size))
    logit = 2 * size if work.compiles("loss") else size + 4 * (1 + (size < 4))
    logits = chunk * model.vocab_size / tensor * logit
    # The last norm's input, the scored tokens, and their gradient in chunks and then joined.
    hidden = tokens * size * model.hidden_size
    return hidden * (1 / tensor + 1) + max(logits + hidden * (1 - chunk / tokens), 2 * hidden)
