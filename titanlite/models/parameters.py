"""A job's parameters: those that the model's layers declare, and those that LoRA adds."""

from dataclasses import replace

from titanlite.config.schema import Adapters, Lora
from titanlite.errors import JobError
from titanlite.models.architecture import EMBEDDING, HEAD, SCORE, Architecture
from titanlite.models.layers import Linear, Table
from titanlite.models.weight import ZEROS, Init, Weight

TOKEN_UPDATES = "token_updates"


def parameters(model: Architecture, lora: Lora) -> dict[str, Weight]:
    """Every parameter by name, in the order of the forward pass."""
    parts, adapters = dict(model.layers().walk()), lora.adapters
    if adapters is None:
        return {name: part for name, part in parts.items() if isinstance(part, Weight)}

    matrices = adaptable_modules(model)
    adapted, weights = _adapted(list(matrices), adapters.targets, model), {}
    for name, part in parts.items():
        if isinstance(part, Weight):
            weights[name] = replace(part, trainable=name == f"{SCORE}.weight")
        elif name in adapted:
            halves = _adapter(name, matrices[name], adapters)
            weights[f"{name}.lora_A"], weights[f"{name}.lora_B"] = halves
    for name in _updated_tables(model, adapted) if lora.token_ids else ():
        weights[f"{name}.{TOKEN_UPDATES}"] = Weight((len(lora.token_ids), model.hidden_size), ZEROS)
    return weights


def token_update_scale(width: int) -> float:
    """The factor on `token_updates`, which acts as a factor on their learning rate.

    An AdamW step raises a token's logit by about the learning rate times the model's width. At
    LoRA's default rate, a narrow model would need many hundreds of steps to write a new token.
    """
    return min(8.0, max(1.0, 4096 / width))


def is_target(model: Architecture, module: str, target: str) -> bool:
    """As in PEFT, a target matches the end of a module's name: Transformers' name, or ours."""
    return any(ends_with(name, target) for name in (model.checkpoint_name(module), module))


def ends_with(name: str, ending: str) -> bool:
    """Whether the last parts of a dotted name are `ending`."""
    return f".{name}".endswith(f".{ending}")


def adaptable_modules(model: Architecture) -> dict[str, Weight]:
    """Each module that LoRA can adapt, with its weight."""
    parts = model.layers().walk()
    return {name: part.weight for name, part in parts if isinstance(part, Linear | Table)}


def _updated_tables(model: Architecture, adapted: set[str]) -> list[str]:
    """The tables that get updates for `lora.token_ids`.

    PEFT cannot put both those and an adapter on one table, and the adapter can learn the tokens.
    A tied head shares the embedding's updates, so the embedding has none if the head is adapted.
    """
    present = [EMBEDDING] if model.score_labels else [EMBEDDING, HEAD]
    tables = [name for name in present if name not in adapted]
    if model.tie_word_embeddings:
        return [] if HEAD in adapted else tables[:1]
    return tables


def _adapter(name: str, weight: Weight, adapters: Adapters) -> tuple[Weight, Weight]:
    """A, `[rank, in]`, and B, `[out, rank]`. The half on the weight's split side is split with it.

    One half starts at zero, so that the adapter changes nothing. PEFT picks the same half.
    """
    (outputs, inputs), split, inits = weight.shape, weight.split, (Init("uniform"), ZEROS)
    if name == EMBEDDING:  # Its input is the token, so it is stored the other way round.
        outputs, inputs, split, inits = inputs, outputs, 1, (ZEROS, Init("normal", 1.0))
    rank = adapters.rank
    return (
        replace(weight, shape=(rank, inputs), init=inits[0], split=1 if split == 1 else None),
        replace(weight, shape=(outputs, rank), init=inits[1], split=0 if split == 0 else None),
    )


def _adapted(modules: list[str], targets: list[str], model: Architecture) -> set[str]:
    adapted = set()
    for target in targets:
        matches = [name for name in modules if is_target(model, name, target)]
        if not matches:
            tables = [name.rpartition(".")[2] for name in (EMBEDDING, HEAD) if name in modules]
            raise JobError(
                f"lora.targets has {target!r}, which matches no module. "
                f"Choose from {', '.join(model.projections + tables)}."
            )
        adapted.update(matches)
    return adapted
