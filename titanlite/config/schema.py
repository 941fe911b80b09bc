"""Every key of a job file: its type, default and description. `None` means "left out"."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
# The upper limits are far above any real job's needs. They refuse a slip before it exhausts memory.
Count = Annotated[int, Field(gt=0, le=2**20)]
Steps = Annotated[int, Field(gt=0, le=10**12)]
Seconds = Annotated[int, Field(gt=0, le=10**9)]

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class General(Section):
    """Where the job runs and where it writes."""

    dump_folder: str = ""
    """The run's folder. Default: `outputs/<job file's stem>`."""
    description: str = ""
    """A line about the job, shown in the start-up summary."""
    print_config: bool = False
    """Print every resolved setting at start-up."""
    restart: bool = False
    """Move the folder's old run aside, to `<folder>.N`, and start at step 0."""
    device: Literal["auto", "cpu", "cuda", "neuron", "xla"] = "auto"
    """`cuda` includes ROCm. If `auto` finds an accelerator that it cannot use, it stops instead of
    training on the CPU."""
    memory_gib: PositiveFloat | None = None
    """Use no more memory than this on each device."""


class Model(Section):
    """A pretrained model, or a size to train from random weights."""

    pretrained: str | None = None
    """A Hub id or folder: architecture, weights, tokenizer and chat template."""
    revision: str | None = None
    """The Hub branch, tag or commit of `pretrained`."""
    name: str | None = None
    """The family, for random weights: `llama2`, `llama3` or `qwen3`."""
    flavor: str | None = None
    """A built-in size of the family, or the path of a `config.json`."""
    config: dict[str, Any] = {}
    """Overrides of the architecture, in Hugging Face's field names."""
    hf_assets_path: str | None = None
    """The tokenizer: a Hub id, a folder, a `tokenizer.json`, tiktoken or SentencePiece file, or
    `bytes`. Default: the pretrained model's; `bytes` for `debugmodel`."""
    add_tokens: list[str] = []
    """New special tokens. The embedding and the head grow to hold them, and their weights are
    trained, under LoRA too."""
    converters: list[Literal["float8", "quantize.linear.float8"]] = []
    """`["float8"]` turns on float8 matmuls in the blocks."""


class Training(Section):
    """What to train on, for how long, and in which batches."""

    dataset: str | None = None
    """`python_docs`, `c4`, `c4_validation`, `c4_test`, a Hub id, or a file, folder or glob."""
    dataset_path: str | None = None
    """A local folder that holds the files of a built-in set, such as `c4`."""
    seq_len: Annotated[int, Field(ge=2, le=2**24)] = 2048
    """Tokens in a sequence. Examples are packed into sequences of this length. The default is
    shortened to a pretrained model's context if that is less."""
    steps: Steps | None = None
    """The number of optimizer steps. Without `epochs`, the data repeats until then. It is required
    for streamed data."""
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """Passes over the data. Default: one, unless `steps` is set. With both, the run ends at
    whichever comes first."""
    global_batch_size: Count | None = None
    """Sequences in a step. Default: if `local_batch_size` is set, that times the data-parallel
    degree. Otherwise about 64,000 tokens, or fewer if the run would have under 100 steps."""
    local_batch_size: Count | None = None
    """Sequences in one forward pass on one rank. Default: the fastest that fits."""
    max_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    mixed_precision_param: Literal["bfloat16", "float32"] | None = None
    """The compute type. Default: bfloat16 on an accelerator that has it, else float32."""


class DataFormat(Section):
    """How one set is read and turned into examples."""

    text: str | None = None
    """A Jinja template that makes a document from a row's columns. Every token is trained. For a
    classifier, it makes the text to classify."""
    prompt: str | None = None
    """A Jinja template for the user's message."""
    response: str | None = None
    """A Jinja template for the answer, which is what is trained."""
    chosen: str | None = None
    """A Jinja template for the preferred answer of a pair."""
    rejected: str | None = None
    """A Jinja template for the other answer of a pair."""
    label: str | None = None
    """A Jinja template for the row's class, or for KTO's `true` or `false`. Default: the column
    `label`."""
    system: str | None = None
    """A Jinja template for the system message."""
    chat: bool | None = None
    """Put the prompt and response through the chat template. Default: if the tokenizer has one."""
    chat_template: str | None = None
    """Another chat template: a file or a Hub id."""
    chat_template_kwargs: dict[str, Any] = {}
    """The chat template's switches, such as `enable_thinking`."""
    date: str | None = None
    """The date that chat templates see, as YYYY-MM-DD. Default: the day the run first started."""
    train_on: Literal["answers", "all"] = "answers"
    """Which tokens of a conversation are trained."""
    truncate: bool = False
    """Allow cutting conversations, pairs and labelled texts that are longer than `seq_len`."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `utf-16`. Default: UTF-8."""
    subset: str | None = None
    """The configuration of a Hub set, a subfolder, or a sheet of an `.xlsx` file."""
    split: str = "train"
    """The split of a Hub set or saved folder."""
    revision: str | None = None
    """The branch, tag or commit of a Hub set."""
    streaming: bool | None = None
    """Read and tokenize during training, instead of caching first. Default: only for `c4` and
    `c4_validation`."""
    shuffle: bool = True
    """Train in a new random order each epoch."""


class MixPart(DataFormat):
    """One set of a mix. Keys that it leaves out come from `[data]`."""

    dataset: str
    """As `training.dataset`."""
    dataset_path: str | None = None
    """As `training.dataset_path`."""
    weight: Annotated[float, Field(ge=1e-12)] = 1.0
    """Its share of the tokens, relative to the other weights."""


class Data(DataFormat):
    """How rows become examples. With no template, the row's columns decide."""

    isolate_documents: bool = True
    """Packed examples do not attend to each other."""
    share_prefixes: bool = True
    """Compute the tokens that examples start with in common only once. The results are the same."""
    mix: list[MixPart] = []
    """Several sets in place of `training.dataset`. One that runs out repeats."""


class Adapters(NamedTuple):
    """The keys of `[lora]` when LoRA is on and their defaults are filled in."""

    rank: int
    alpha: float
    dropout: float
    targets: list[str]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Lora(Section):
    """Low-rank adapters on a frozen model."""

    rank: Annotated[int, Field(gt=0, le=2**16)] | None = None
    """The adapters' rank. Setting it turns LoRA on."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: ShareBelowOne | None = None
    """Dropout on the input of a projection's adapter. Default: none."""
    targets: list[str] | None = None
    """Hugging Face's module names, `embed_tokens` and `lm_head` included. Default: the seven
    projections."""
    token_ids: list[NonNegativeInt] = []
    """Tokens whose embeddings and head weights are trained beside the adapter. New tokens, and
    those in the data that the base model was never trained on, are added to the list."""
    adapter: str | None = None
    """A PEFT adapter folder to continue training from. It supplies the keys above that are left
    out."""

    @property
    def enabled(self) -> bool:
        return self.rank is not None or self.adapter is not None

    @property
    def adapters(self) -> Adapters | None:
        if self.rank is None:
            return None
        assert self.alpha is not None and self.dropout is not None and self.targets is not None
        return Adapters(self.rank, self.alpha, self.dropout, self.targets)


class Objective(Section):
    """What training minimizes. A setting that the objective does not use is an error."""

    name: str | None = None
    """`next_token`, `dpo`, `simpo`, `orpo`, `kto`, `classify`, `reward`, or `module:Class` for your
    own. Default: `dpo` for rows with `chosen` and `rejected`, `classify` with `data.text` and
    `data.label`, and otherwise `next_token`."""
    beta: PositiveFloat | None = None
    """For `dpo` and `kto`, a higher value keeps the model nearer to its reference. For `simpo` it
    scales the rewards, and for `orpo` it weighs the odds ratio. Default: 0.1."""
    loss_type: list[Literal["sigmoid", "ipo", "hinge", "sft"]] | None = None
    """For `dpo`: one loss, or several to add up. Default: `sigmoid`."""
    loss_weights: list[NonNegativeFloat] | None = None
    """For `dpo`: the weight of each loss in `loss_type`. Default: 1 for each."""
    simpo_gamma: NonNegativeFloat | None = None
    """For `simpo`: the margin by which the chosen answer should win. Default: 0.5."""
    desirable_weight: NonNegativeFloat | None = None
    """For `kto`: the weight of the rows whose label is true. Default: 1."""
    undesirable_weight: NonNegativeFloat | None = None
    """For `kto`: the weight of the rows whose label is false. Default: 1."""
    center_rewards_coefficient: NonNegativeFloat | None = None
    """For `reward`: the weight of a penalty that keeps the scores centred on 0. Default: 0."""
    labels: list[str] | None = None
    """For `classify`: the classes, in the order of the model's outputs. Default: those of the
    training rows, sorted."""
    settings: dict[str, Any] = {}
    """For `module:Class`: keyword arguments for your class."""
    folder: str | None = None
    """For `module:Class`: a folder to import the module from. Default: the job file's, if the
    module is there."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that the objective's class is made with."""
        return (
            self.model_dump(exclude={"name", "settings", "folder"}, exclude_none=True)
            | self.settings
        )


class Optimizer(Section):
    """The optimizer and its learning rate."""

    name: Literal["AdamW", "Muon"] = "AdamW"
    """With `Muon`, it updates the blocks' matrices and AdamW updates the rest. Both use `lr`."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: 3e-4 from scratch, 2e-5 to fine-tune, 2e-4 for LoRA. The
    other objectives have [defaults of their own](objectives.md)."""
    weight_decay: NonNegativeFloat | None = None
    """Decoupled weight decay, on every trained weight. Default: 0.1 from scratch, else 0."""
    beta1: ShareBelowOne = 0.9
    """AdamW's decay of the mean gradient."""
    beta2: ShareBelowOne = 0.95
    """AdamW's decay of the mean squared gradient."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""


class Schedule(Section):
    """The learning rate over the run: warm-up, a plateau, decay."""

    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Default: 3% of the run."""
    total_steps: Steps | None = None
    """The schedule's length. Default: the run's."""
    decay_ratio: Share | None = None
    """The share of the run, at its end, over which the rate decays. Default: all after warm-up."""
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Share = 0.0
    """The decay ends at this share of the peak rate."""

    def length(self, run_steps: int) -> int:
        """A schedule without `total_steps` follows the run, also when the run is extended."""
        return run_steps if self.total_steps is None else self.total_steps


class Validation(Section):
    """The loss on held-out data, which is read with the same templates and `seq_len`."""

    enable: bool | None = None
    """Default: on if `dataset`, `split` or `holdout` is set."""
    dataset: str | None = None
    """A separate validation set. It takes the same values as `training.dataset`."""
    dataset_path: str | None = None
    """A local folder that holds the files of a built-in set, such as `c4`."""
    split: str | None = None
    """A split of `validation.dataset`, or else of the training set."""
    subset: str | None = None
    """The configuration of `validation.dataset`."""
    revision: str | None = None
    """The branch, tag or commit of `validation.dataset`."""
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """A share of the training rows, picked by a hash of their content and never trained on."""
    freq: PositiveInt | None = None
    """Steps between validations, besides the first and last. Default: a tenth of the run."""
    steps: Steps | None = None
    """Score at most this many batches. Default, or -1: the whole set, and 50 of a stream."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a lower loss, and export the best step."""

    @property
    def has_data(self) -> bool:
        return bool(self.dataset or self.split or self.holdout)


class Parallelism(Section):
    """How the work is split over devices. Degrees that are left out are chosen for speed."""

    data_parallel_replicate_degree: Count | None = None
    """The number of data-parallel replicas of the model."""
    data_parallel_shard_degree: Count | None = None
    """Ranks that each replica is sharded over, with FSDP2, or with ZeRO-1 on `xla`. -1 takes all
    remaining ranks."""
    tensor_parallel_degree: Count | None = None
    """Ranks that each matmul is split over. Sequence parallelism is on whenever this is above 1."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """`never` keeps gathered weights for the backward pass: more memory, less communication."""
    enable_async_tensor_parallel: bool = False
    """Accepted from torchtitan's files with a notice; it has no effect."""
    pipeline_parallel_degree: Count = 1
    """Only 1: there is no pipeline parallelism."""
    pipeline_parallel_schedule: str = "1F1B"
    """Accepted from torchtitan's files; it belongs to pipeline parallelism."""
    context_parallel_degree: Count = 1
    """Only 1: there is no context parallelism."""


class ActivationCheckpoint(Section):
    """Recomputing activations in the backward pass, to save memory."""

    mode: Literal["none", "selective", "full", "memory_budget"] | None = None
    """Default: the fastest that fits."""
    selective_ac_option: str = "2"
    """For `selective`: `op` keeps matmuls and attention and recomputes the rest; a number N
    recomputes every Nth block."""
    memory_budget: Share = 0.5
    """For `memory_budget`: the share of blocks that keep their activations. 0 is `full`."""

    @property
    def by_operator(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option == "op"

    def recomputed_blocks(self, layers: int) -> range:
        """The blocks that keep only their input."""
        if self.mode == "memory_budget":
            return range(layers - round(layers * self.memory_budget))
        if self.mode == "selective" and not self.by_operator:
            every = int(self.selective_ac_option)
            return range(every - 1, layers, every)
        return range(layers if self.mode == "full" else 0)


class Compile(Section):
    """torch.compile."""

    enable: bool | None = None
    """Default: on for an accelerator, off for a CPU."""
    components: list[Literal["model", "loss"]] = ["model", "loss"]
    """What to compile: each block, and the loss."""


class Float8(Section):
    """Settings of the `float8` converter."""

    filter_fqns: list[str] = []
    """Projections whose name contains one of these stay in the compute type, as the head does."""
    enable_fsdp_float8_all_gather: bool = False
    """Accepted from torchtitan's files with a notice; it has no effect."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """Accepted from torchtitan's files with a notice; it has no effect."""


class QuantizeLinear(Section):
    float8: Float8 = Float8()


class Quantize(Section):
    linear: QuantizeLinear = QuantizeLinear()


class Checkpoint(Section):
    """Saving, resuming and the final export."""

    enable: bool = True
    """If this is off, no weights are written at all: no checkpoint and no export."""
    folder: str = "checkpoint"
    """The checkpoints' folder, relative to `job.dump_folder`. Two runs cannot share one."""
    interval: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_latest_k: NonNegativeInt = 2
    """How many checkpoints to keep; 0 keeps all."""
    keep_best: bool = False
    """Also keep the checkpoint with the lowest validation loss."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
    """The `async` modes copy the state to host memory, and write it in the background."""
    last_save_model_only: bool = False
    """Leave the optimizer out of the last checkpoint; the run cannot be extended then."""
    initial_load_path: str | None = None
    """A `step-N` folder whose weights a new run starts from."""
    export_dtype: Literal["float16", "bfloat16", "float32"] | None = None
    """The type of `export/`. Default: the pretrained weights', else bfloat16."""


class Metrics(Section):
    """What is logged, and where."""

    log_freq: PositiveInt = 1
    """Steps between lines of `metrics.jsonl`."""
    enable_tensorboard: bool = False
    """Also log to TensorBoard."""
    save_tb_folder: str = "tb"
    """TensorBoard's folder, inside `job.dump_folder`."""
    enable_wandb: bool = False
    """Also log to Weights & Biases, which reads its own `WANDB_*` variables."""
    disable_color_printing: bool = False
    """No colour on a terminal."""


class Profiling(Section):
    """PyTorch's profiler and memory snapshots."""

    enable_profiling: bool = False
    """Write a trace every `profile_freq` steps."""
    save_traces_folder: str = "profile_traces"
    """The traces' folder, inside `job.dump_folder`."""
    profile_freq: PositiveInt = 10
    """Steps between traces and snapshots."""
    profiler_warmup: NonNegativeInt = 3
    """Steps that the profiler runs before each trace."""
    profiler_active: PositiveInt = 1
    """Steps in each trace."""
    enable_memory_snapshot: bool = False
    """Write a GPU memory snapshot every `profile_freq` steps."""
    save_memory_snapshot_folder: str = "memory_snapshot"
    """The snapshots' folder, inside `job.dump_folder`."""


class Comm(Section):
    """How long a rank waits for the others."""

    init_timeout_seconds: Seconds = 1800
    """The timeout while ranks start, compile, save or wait for data."""
    train_timeout_seconds: Seconds = 600
    """The timeout for a collective on the devices, after the first step."""


class Debug(Section):
    """Reproducibility."""

    seed: NonNegativeInt = 0
    """Seeds the initial weights, the data's order and dropout."""


class Job(Section):
    """A titanlite job."""

    job: General = General()
    model: Model = Model()
    training: Training = Training()
    data: Data = Data()
    lora: Lora = Lora()
    objective: Objective = Objective()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: Schedule = Schedule()
    validation: Validation = Validation()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    compile: Compile = Compile()
    quantize: Quantize = Quantize()
    checkpoint: Checkpoint = Checkpoint()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()

    def updated(self, **sections: dict[str, Any]) -> "Job":
        """A copy with some keys set: `job.updated(training={"steps": 10})`."""
        changed = {
            name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()
        }
        return self.model_copy(update=changed)

    def with_keys(self, keys: dict[str, Any]) -> "Job":
        """As `updated`, by dotted name: `job.with_keys({"training.steps": 10})`."""
        sections: dict[str, dict[str, Any]] = {}
        for name, value in keys.items():
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
        return self.updated(**sections)

    def filled(self, **sections: dict[str, Any]) -> "Job":
        """As `updated`, but only for the keys that were left out."""
        return self.updated(
            **{
                name: {k: v for k, v in keys.items() if getattr(getattr(self, name), k) is None}
                for name, keys in sections.items()
            }
        )
