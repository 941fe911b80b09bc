"""The decoder's shape and switches, read from a Hugging Face config."""

import difflib
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from titanlite.errors import JobError

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What Transformers assumes for a field that a family's config leaves out.
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 2**17},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}

# The fields that each kind of RoPE scaling needs.
_ROPE_TYPES = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor"],
}

# Fields that would change the computation, and the only value that the decoder has.
_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
}

# The upper limits are far above any published model's, so that only a mistake passes them.
Count = Annotated[int, Field(gt=0, le=2**12)]
Width = Annotated[int, Field(gt=0, le=2**20)]
Tokens = Annotated[int, Field(gt=0, le=2**31)]
_ROPE_NUMBERS = (
    *("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)
# The fields that are read before pydantic has checked the config.
_TYPES = {
    "model_type": (str, "text"),
    "architectures": (list, "a list"),
    "layer_types": (list, "a list"),
    "num_hidden_layers": (int, "a whole number"),
    "rope_scaling": (dict, "a table"),
    "rope_parameters": (dict, "a table"),
}


class Architecture(BaseModel):
    """A `config.json`. Fields that do not affect the computation ride along to the export."""

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())

    model_type: str
    vocab_size: Annotated[int, Field(gt=0, le=2**24)]
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    max_position_embeddings: Tokens = 2048
    rms_norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-6
    initializer_range: Annotated[float, Field(gt=0, le=10)] = 0.02
    rope_theta: Annotated[float, Field(gt=1, le=1e30)] = 10000.0
    rope_scaling: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Tokens | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    @property
    def biased(self) -> tuple[str, ...]:
        """The projections that have a bias."""
        if self.model_type == "qwen2":
            return ("q_proj", "k_proj", "v_proj")
        attention = self.attention_bias and self.model_type != "mistral"
        mlp = self.mlp_bias and self.model_type == "llama"
        return ("q_proj", "k_proj", "v_proj", "o_proj") * attention + (
            ("gate_proj", "up_proj", "down_proj") * mlp
        )

    @property
    def windows(self) -> list[int | None]:
        """For each layer, how many tokens a token sees, itself included; None for all."""
        layers = range(self.num_hidden_layers)
        if self.model_type == "mistral":
            sliding = [True for _ in layers]
        elif self.model_type == "llama" or not self.use_sliding_window:
            sliding = [False for _ in layers]
        elif self.layer_types:
            sliding = [kind == "sliding_attention" for kind in self.layer_types]
        else:
            sliding = [layer >= self.max_window_layers for layer in layers]
        return [self.sliding_window if slides else None for slides in sliding]

    def to_config(self) -> dict[str, Any]:
        """The `config.json`, with RoPE in the spelling that Transformers 4 and 5 both read."""
        return {**self.model_dump(exclude_unset=True), "architectures": [CLASSES[self.model_type]]}


def read_architecture(
    config: dict[str, Any], overrides: dict[str, Any] | None = None, origin: str = "the config"
) -> Architecture:
    """Check a config and its overrides; refuse by name whatever the decoder would approximate."""
    overrides = overrides or {}
    known = {*Architecture.model_fields, *_FIXED, *config, "rope_parameters"}
    for key in overrides.keys() - known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        fields_known = f"The fields are {', '.join(sorted(Architecture.model_fields))}."
        advice = f"Did you mean {near[0]}?" if near else fields_known
        raise JobError(f"model.config.{key} is not a field of {origin}. {advice}")
    for key, (kind, words) in _TYPES.items():
        for value in (config.get(key), overrides.get(key)):
            if value is not None and not isinstance(value, kind):
                raise JobError(f"{origin}, with [model.config]: {key} must be {words}.")

    fields = _one_rope_spelling(config)
    if "num_hidden_layers" in overrides and fields.get("layer_types"):
        fields["layer_types"] = fields["layer_types"][: overrides["num_hidden_layers"]]
    fields |= _one_rope_spelling(overrides)
    if missing := _unsupported(fields):
        raise JobError(f"{origin} needs what titanlite does not have: {'; '.join(missing)}.")

    fields = _FAMILY_DEFAULTS[fields["model_type"]] | fields
    heads, width = fields.get("num_attention_heads"), fields.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        fields["num_key_value_heads"] = fields.get("num_key_value_heads") or heads
        fields["head_dim"] = fields.get("head_dim") or width // heads
    try:
        architecture = Architecture(**fields)
    except ValidationError as error:
        faults = [f"{fault['loc'][0]}: {fault['msg'].lower()}" for fault in error.errors()]
        raise JobError(f"{origin}, with [model.config]: {'; '.join(faults)}.") from None
    _check_shapes(architecture, origin)
    _check_rope(architecture.rope_scaling or {}, origin)
    return architecture


def _one_rope_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrite `rope_parameters` as `rope_theta` and `rope_scaling`."""
    fields = dict(config)
    parameters = fields.pop("rope_parameters", None)
    rope = dict(fields.get("rope_scaling") or parameters or {})
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            fields[key] = rope.pop(key)
    kind = rope.pop("rope_type", None) or rope.get("type")
    if kind or rope:
        fields["rope_scaling"] = None if kind == "default" else {**rope, "rope_type": kind}
    return fields


def _unsupported(fields: dict[str, Any]) -> list[str]:
    family = fields.get("model_type")
    if any(fields.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        return [f"a mixture of experts (model_type {family!r})"]
    if family not in CLASSES:
        return [f"model_type {family!r} (it has {', '.join(CLASSES)})"]
    missing = [
        "a quantized base (quantization_config); start from the unquantized model"
        if key == "quantization_config"
        else f"{key} = {fields[key]!r}"
        for key, only in _FIXED.items()
        if fields.get(key) not in (only, None)
    ]
    missing += [
        f"the class {name} (it has {CLASSES[family]})"
        for name in fields.get("architectures") or []
        if str(name).lower() != CLASSES[family].lower()
    ]
    if rope := fields.get("rope_scaling"):
        kind = rope["rope_type"] and str(rope["rope_type"])
        if kind not in _ROPE_TYPES:
            missing.append(f"the RoPE type {kind!r} (it has {', '.join(_ROPE_TYPES)})")
        missing += [
            f"{kind} RoPE scaling without {key}"
            for key in _ROPE_TYPES.get(kind, [])
            if rope.get(key) is None
        ]
    if family == "mistral" and len({*map(str, fields.get("layer_types") or [])}) > 1:
        missing.append("Mistral with mixed layer_types")
    return missing


def _check_rope(scaling: dict[str, Any], origin: str) -> None:
    for key in _ROPE_NUMBERS:
        value, least = scaling.get(key), 0 if key.startswith("mscale") else 1e-6
        if value is not None and not (isinstance(value, int | float) and least <= value <= 2**31):
            raise JobError(f"{origin}: RoPE's {key} must be a number from {least} to {2**31}.")
    llama3 = scaling.get("rope_type") == "llama3"
    if llama3 and scaling["low_freq_factor"] > scaling["high_freq_factor"]:
        raise JobError(f"{origin}: RoPE's low_freq_factor must not exceed its high_freq_factor.")


def _check_shapes(model: Architecture, origin: str) -> None:
    if model.num_attention_heads % model.num_key_value_heads:
        raise JobError(
            f"{origin}: num_key_value_heads = {model.num_key_value_heads} must divide "
            f"num_attention_heads = {model.num_attention_heads}. Set both in [model.config]."
        )
    if model.head_dim % 2:
        raise JobError(f"{origin}: RoPE needs an even head_dim, not {model.head_dim}.")
    if model.model_type == "llama" and model.hidden_size % model.num_attention_heads:
        raise JobError(
            f"{origin}: Transformers opens a Llama only if num_attention_heads = "
            f"{model.num_attention_heads} divides hidden_size = {model.hidden_size}."
        )
    if model.layer_types and len(model.layer_types) != model.num_hidden_layers:
        raise JobError(
            f"{origin}: layer_types has {len(model.layer_types)} entries for "
            f"{model.num_hidden_layers} layers. Set model.config.layer_types."
        )
