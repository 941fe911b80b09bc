"""What an export holds besides weights: the tokenizer, the chat template and the stop tokens."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from titanlite.config.objectives import is_users_own, stated_name
from titanlite.config.schema import DataFormat
from titanlite.data.examples.encoder import Encoder
from titanlite.data.task import encoder_for
from titanlite.files import read_json
from titanlite.run.inputs import Inputs

log = logging.getLogger(__name__)

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def encoders(inputs: Inputs) -> list[Encoder]:
    """An encoder for each training set. No data is read."""
    job, model = inputs.job, inputs.architecture
    if is_users_own(job.objective.name or ""):  # Only its rows could say what it is trained on.
        job = job.updated(objective={"name": stated_name(job.updated(objective={"name": None}))})
    limits = model.vocab_size, model.learned_positions
    return [encoder_for(job, format, inputs.tokenizer, *limits) for format in _formats(inputs)]


def _formats(inputs: Inputs) -> Sequence[DataFormat]:
    return inputs.job.data.mix or (inputs.job.data,)


def save_tokenizer(inputs: Inputs, folder: Path) -> None:
    if inputs.tokenizer is None:
        log.warning("The job names no tokenizer (model.hf_assets_path), so none is exported.")
        return
    template = next(filter(None, (encoder.chat_template for encoder in encoders(inputs))), None)
    # A variable that differs between the sets of a mix is for the caller to choose.
    first, *others = [f.chat_template_kwargs for f in _formats(inputs) if f.text is None] or [{}]
    shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    tokenizer = inputs.tokenizer
    if inputs.architecture.score_labels:
        tokenizer = replace(tokenizer, named=tokenizer.named | {"pad_token": pad_token(inputs)})
    tokenizer.save(folder, template and _with_defaults(template, shared))


def pad_token(inputs: Inputs) -> str:
    """The pad token for a model with a score head. It must be one that ends no example.

    Transformers scores the last token that is not the pad token. If that were the EOS, and the
    examples end with an EOS, it would score the token before the one that was trained.
    """
    tokenizer = inputs.tokenizer
    assert tokenizer
    vocabulary, texts = tokenizer.backend.get_vocab(), [each.text for each in _formats(inputs)]
    endings = {
        id for token, id in tokenizer.added.items() if any(token in (t or "") for t in texts)
    }
    if inputs.job.objective.name == "reward":  # A classifier's text gets no stop token.
        endings |= {tokenizer.eos_id, *(id for each in encoders(inputs) for id in each.stop_ids)}
    usable = {token for token, id in vocabulary.items() if id not in endings}
    # GPT-2 has no special token but its EOS. A new token would not fit the base of an adapter, so
    # the last resort is the longest ordinary token, which no real text spells out.
    longest = max(usable, key=lambda token: (len(token), token))
    named = (tokenizer.named.get(f"{role}_token", "") for role in ("pad", "eos", "unk", "bos"))
    return next((token for token in named if token in usable), longest)


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """Make training's `chat_template_kwargs` the template's defaults. A caller's values still win.

    Python's `repr` of a JSON value is also a Jinja literal.
    """
    values = json.loads(json.dumps(variables, default=str))
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in values.items()
        if name.isidentifier()
    ]
    return "".join(lines) + template


def generation_config(inputs: Inputs) -> dict[str, Any]:
    """The base's generation config, with training's stop tokens ahead of its own."""
    source, tokenizer = inputs.source, inputs.tokenizer
    config = {key: getattr(inputs.architecture, key, None) for key in TOKEN_IDS}
    if source.folder and (path := source.folder / "generation_config.json").exists():
        config |= read_json(path)
    config.pop("_from_model_config", None)  # It can make Transformers prefer config.json.
    stops = config["eos_token_id"]
    stops = [stops] if isinstance(stops, int) else stops or []
    if tokenizer and source.tokenizer != source.pretrained:  # The base's ids may not apply.
        stops, config["bos_token_id"], config["pad_token_id"] = [], tokenizer.bos_id, None
    trained = [token for encoder in encoders(inputs) for token in encoder.stop_ids]
    config["eos_token_id"] = list(dict.fromkeys(trained + stops)) or None
    if config["pad_token_id"] is None and tokenizer:
        config["pad_token_id"] = tokenizer.eos_id
    return config
