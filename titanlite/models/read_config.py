"""Reads a Hugging Face config into its family's `Architecture`, or refuses it by name."""

import difflib
from typing import Any

from pydantic import ValidationError

from titanlite.errors import JobError
from titanlite.models.architecture import Architecture
from titanlite.models.families import families

# The fields that each kind of RoPE scaling needs.
_ROPE_TYPES = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor"],
}

_ROPE_NUMBERS = (
    *("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)
_SET_BY_OBJECTIVE = {"score_labels", "uses_dropout"}
# The fields that are read before pydantic has checked the config.
_TYPES = {
    "model_type": (str, "text"),
    "architectures": (list, "a list"),
    "layer_types": (list, "a list"),
    "num_hidden_layers": (int, "a whole number"),
    "num_labels": (int, "a whole number"),
    "id2label": (dict, "a table"),
    "rope_scaling": (dict, "a table"),
    "rope_parameters": (dict, "a table"),
}


def read_architecture(
    config: dict[str, Any], overrides: dict[str, Any] | None = None, origin: str = "the config"
) -> Architecture:
    """Check a config and its overrides; refuse by name whatever the decoder would approximate."""
    overrides = overrides or {}
    family = families().get(str((config | overrides).get("model_type")), Architecture)
    fields_of_config = {*family.model_fields, *family.CONFIG_NAMES} - _SET_BY_OBJECTIVE
    known = {*fields_of_config, *family.FIXED, *config, "rope_parameters"}
    for key in overrides.keys() - known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        fields_known = f"The fields are {', '.join(sorted(fields_of_config))}."
        advice = f"Did you mean {near[0]}?" if near else fields_known
        raise JobError(f"model.config.{key} is not a field of {origin}. {advice}")
    if overrides.get(key := family.ATTENTION_DROPOUT or ""):
        raise JobError(f"model.config.{key}: titanlite has no attention dropout. Set it to 0.")
    config, overrides = _with_our_names(config, family), _with_our_names(overrides, family)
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

    fields = family.DEFAULTS | fields
    if family.scoring_class() in (fields.get("architectures") or []):
        fields["score_labels"] = _label_names(fields, origin)
    heads, width = fields.get("num_attention_heads"), fields.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        fields["num_key_value_heads"] = fields.get("num_key_value_heads") or heads
        fields["head_dim"] = fields.get("head_dim") or width // heads
    try:
        architecture = family(**fields)
    except ValidationError as error:
        faults = [f"{each['loc'][0]}: {each['msg'].lower()}" for each in error.errors()]
        raise JobError(f"{origin}, with [model.config]: {'; '.join(faults)}.") from None
    for fault in architecture.faults():
        raise JobError(f"{origin}: {fault}")
    _check_rope(architecture.rope_scaling or {}, origin)
    return architecture


def _with_our_names(config: dict[str, Any], family: type[Architecture]) -> dict[str, Any]:
    names = family.CONFIG_NAMES
    renamed = {names[key]: value for key, value in config.items() if key in names}
    return {key: value for key, value in config.items() if key not in names} | renamed


def unnamed_labels(count: int) -> list[str]:
    """The names that Transformers gives to labels that have none."""
    return [f"LABEL_{index}" for index in range(count)]


def _label_names(config: dict[str, Any], origin: str) -> list[str]:
    if not (names := config.get("id2label")):
        return unnamed_labels(min(config.get("num_labels") or 2, 2**20))
    if names.keys() != {str(index) for index in range(len(names))}:
        raise JobError(f"{origin}: the keys of id2label must count up from 0.")
    return [str(names[str(index)]) for index in range(len(names))]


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
    if family not in families():
        return [f"model_type {family!r} (it has {', '.join(families())})"]
    missing = list(families()[family].unsupported(fields))
    if rope := fields.get("rope_scaling"):
        kind = rope["rope_type"] and str(rope["rope_type"])
        if kind not in _ROPE_TYPES:
            missing.append(f"the RoPE type {kind!r} (it has {', '.join(_ROPE_TYPES)})")
        missing += [
            f"{kind} RoPE scaling without {key}"
            for key in _ROPE_TYPES.get(kind, [])
            if rope.get(key) is None
        ]
    return missing


def _check_rope(scaling: dict[str, Any], origin: str) -> None:
    for key in _ROPE_NUMBERS:
        value, least = scaling.get(key), 0 if key.startswith("mscale") else 1e-6
        if value is not None and not (isinstance(value, int | float) and least <= value <= 2**31):
            raise JobError(f"{origin}: RoPE's {key} must be a number from {least} to {2**31}.")
    llama3 = scaling.get("rope_type") == "llama3"
    if llama3 and scaling["low_freq_factor"] > scaling["high_freq_factor"]:
        raise JobError(f"{origin}: RoPE's low_freq_factor must not exceed its high_freq_factor.")
