"""An estimate of the seconds that a step takes. It is good enough to rank the ways to run a job."""

from titanlite.planning.workload import Strategy, Workload

# Bytes moved for each trained value in an update: its master, gradient, two moments and cast.
UPDATE_BYTES = 40
# How often a block's elementwise kernels read or write each activation, in one pass.
ELEMENTWISE_ACCESSES = 2.5
# Work that runs behind computation still slows it down, by this share of its own time.
UNHIDDEN_SHARE = 0.25
# Below this bandwidth, GPUs mostly send through the host's memory, and that overlaps less well.
SLOW_LINK, SLOW_LINK_UNHIDDEN_SHARE = 20e9, 0.5
# TP's many small collectives, each of which waits for the slowest rank, get this share of a link.
TP_LINK_SHARE = 0.6


def step_seconds(work: Workload, strategy: Strategy) -> float:
    model, size, hardware, rates = work.model, work.value_bytes, work.hardware, work.rates
    replicate, shard, tensor = strategy.layout
    whole = work.sizes(tensor).model
    tokens, layers = strategy.micro_batch_size * work.job.training.seq_len, model.num_hidden_layers
    compute = _compute_seconds(work, strategy)

    def sending(amount: float, ranks: int, span: int) -> float:
        """An all-gather or reduce-scatter among `ranks` ranks that lie within `span` neighbours."""
        rate = rates.link if span <= hardware.per_node else rates.network
        return amount * (ranks - 1) / ranks / rate

    def overlapped(seconds: float, unhidden: float = UNHIDDEN_SHARE) -> float:
        """What is added by work that runs at the same time as one micro-batch's computation."""
        return max(seconds - compute, unhidden * seconds)

    slow_link = hardware.kind == "cuda" and rates.link < SLOW_LINK
    unhidden = SLOW_LINK_UNHIDDEN_SHARE if slow_link else UNHIDDEN_SHARE
    launches = layers * rates.block_launch * (1 + 2 * (shard > 1) + (tensor > 1))
    micro_batch = compute + overlapped(launches)
    if work.float8 and shard == 1 and not work.job.lora.enabled:
        # A float8 matmul cannot add to a gradient's float32 sum, so another kernel does.
        micro_batch += (8 + size) * layers * work.sizes(tensor).block.trained / rates.memory
    passes = 2 + strategy.recomputed / layers
    tp_bytes = 4 * layers * passes * tokens * model.hidden_size * size
    micro_batch += sending(tp_bytes, tensor, tensor) / TP_LINK_SHARE
    step = sending(2 * 4 * whole.trained / shard, replicate, hardware.count)
    if shard == 1:  # Otherwise FSDP2's collectives are the ones that overlap with computation.
        step = overlapped(step, unhidden)
    if hardware.kind == "xla":  # ZeRO-1 sends once a step.
        step += sending((4 + size) * whole.trained, shard, shard * tensor)
    elif shard > 1:  # FSDP2 gathers the weights twice, and reduce-scatters float32 gradients.
        fsdp_bytes = 2 * size * whole.all + 4 * whole.trained
        micro_batch += overlapped(sending(fsdp_bytes, shard, shard * tensor), unhidden)
        micro_batch += 2 * fsdp_bytes / rates.memory  # It copies them out of or into a buffer.
    update = UPDATE_BYTES * whole.trained / shard / rates.memory
    return _micro_batches_run(work, strategy) * micro_batch + step + update


def _micro_batches_run(work: Workload, strategy: Strategy) -> float:
    """Shared prefixes leave fewer. On a GPU the last one is, on average, half padding."""
    needed = strategy.micro_batches * work.computed_fraction
    if work.hardware.kind == "cpu" or work.computed_fraction == 1:
        return needed
    return min(strategy.micro_batches, max(1, needed + 0.5))


def _compute_seconds(work: Workload, strategy: Strategy) -> float:
    """One micro-batch's kernels. A sequence is taken to be one example, all trained."""
    model, rates, tensor = work.model, work.rates, strategy.layout.tensor
    whole, block, _ = work.sizes(tensor)
    layers, seq_len = model.num_hidden_layers, work.job.training.seq_len
    each = work.activations(tensor)

    # FLOPs for each token. A matmul runs forward, for its input's gradient, and for its weight's.
    embedding = model.vocab_size * model.hidden_size / tensor * (not model.tie_word_embeddings)
    multiplied = whole.all - embedding  # A table that is only looked up takes no matmul.
    flops = 2 * (2 * multiplied + min(whole.trained, multiplied) + strategy.recomputed * block.all)
    # Causal attention takes 2 * seq_len * queries forward, and 2.5 times as many backward.
    flops += 2 * seq_len * each.queries * (3.5 * layers + strategy.recomputed)

    activations = 3 * each.activated + 4 * model.hidden_size / tensor + each.queries + each.keys
    values = ELEMENTWISE_ACCESSES * activations * (2 * layers + strategy.recomputed)
    if strategy.keeps_only_matmuls and work.compiles("model"):
        # The norms are read and written again. SwiGLU is fused with its own backward kernel.
        values += layers * (2 * each.normalized + each.activated)
    elif strategy.keeps_only_matmuls:
        values += layers * ELEMENTWISE_ACCESSES * activations
    moved = values * work.value_bytes
    return strategy.micro_batch_size * seq_len * (flops / rates.matmul + moved / rates.memory)
