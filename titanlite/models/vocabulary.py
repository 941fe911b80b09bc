"""A job's tokenizer, and the size of the embedding and head that go with it."""

from dataclasses import replace
from pathlib import Path

from titanlite.config.schema import Model
from titanlite.data.tokenizers.load import chat_template_in, holds_tokenizer, load_tokenizer
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.errors import JobError, RunError
from titanlite.models.sizes import DEBUG
from titanlite.models.source import ModelSource


def open_tokenizer(
    source: ModelSource, model: Model, adapter: str | None
) -> tuple[ModelSource, Tokenizer | None, list[int]]:
    """The model with room for every token, the tokenizer, and the ids that are new to the model.

    Unless the job names a tokenizer, one that was saved with the adapter replaces the model's.
    """
    adapter = None if model.hf_assets_path else adapter
    name = adapter if adapter and holds_tokenizer(Path(adapter)) else source.tokenizer
    if name is None:
        if model.add_tokens:
            raise JobError("model.add_tokens needs a tokenizer. Name one in model.hf_assets_path.")
        return source, None, []
    own = name == source.pretrained
    tokenizer = load_tokenizer(name, source.revision if own else None)
    base = tokenizer if own else _base_tokenizer(source)
    if adapter:
        template = chat_template_in(Path(adapter)) or (base or tokenizer).chat_template
        tokenizer = replace(tokenizer, chat_template=template)

    sized_by_tokenizer = model.flavor == DEBUG and "vocab_size" not in model.config
    new_ids = set() if sized_by_tokenizer else _appended_ids(tokenizer, base, source, name)
    if model.add_tokens:
        if not all(map(str.strip, model.add_tokens)):
            raise JobError("model.add_tokens has a token that is empty or blank. Remove it.")
        tokenizer = tokenizer.with_special_tokens(model.add_tokens)
        new_ids.update(tokenizer.added[token] for token in model.add_tokens)

    size = max(tokenizer.vocab_size, 0 if sized_by_tokenizer else source.architecture.vocab_size)
    architecture = source.architecture.model_copy(update={"vocab_size": size})
    return replace(source, architecture=architecture), tokenizer, sorted(new_ids)


def _base_tokenizer(source: ModelSource) -> Tokenizer | None:
    """The pretrained model's own tokenizer. It may have none, which is why the job names one."""
    try:
        return load_tokenizer(source.pretrained, source.revision) if source.pretrained else None
    except RunError:  # The Hub has failed, which says nothing about the model.
        raise
    except JobError:
        return None


def _appended_ids(
    tokenizer: Tokenizer, base: Tokenizer | None, source: ModelSource, name: str
) -> set[int]:
    """The ids that the tokenizer appends to the model's vocabulary. Refuses any other excess."""
    size = source.architecture.vocab_size
    known = min(size, source.base_vocab_size or size)
    if base and base is not tokenizer:
        extends = base.backend.get_vocab().items() <= tokenizer.backend.get_vocab().items()
        known = min(known, base.vocab_size) if extends else known
    else:
        added = set(tokenizer.added.values())
        extends = bool(source.pretrained) and added.issuperset(range(known, tokenizer.vocab_size))
    if extends:
        return set(range(known, tokenizer.vocab_size))
    if tokenizer.vocab_size > size:
        raise JobError(
            f"The tokenizer {name} has {tokenizer.vocab_size:,} tokens, but the model has "
            f"{size:,}. "
            + (
                "It is not the model's tokenizer with more tokens appended. Use the model's own, "
                "and name new tokens in model.add_tokens."
                if source.pretrained
                else f"Set model.config.vocab_size = {tokenizer.vocab_size}."
            )
        )
    return set()
