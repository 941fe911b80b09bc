"""Finding the tokens in the data that a frozen base model cannot read or write.

Adapters on the projections cannot tell apart two tokens whose vectors are alike. LoRA therefore
also trains the vectors of such tokens, in the embedding and in the head.
"""

import torch

from titanlite.data.corpus import Corpus
from titanlite.models.architecture import EMBEDDING, HEAD
from titanlite.models.pretrained import BaseTables
from titanlite.run.export.tokens import encoders
from titanlite.run.inputs import Inputs
from titanlite.run.open_inputs import with_trained_tokens

# Tokens that are never seen all get the same updates, so their vectors in the head end up alike.
# For `<|im_end|>`, the distance to the nearest other vector is 0.014 of its norm in SmolLM2-135M,
# which never saw it, and 0.14 in SmolLM2-135M-Instruct.
TWIN_DISTANCE = 0.05
# In an untied embedding they get no updates, and weight decay shrinks their vectors to nothing.
BLANK_NORM = 1e-3


def tokens_to_train(inputs: Inputs, corpus: Corpus) -> list[int]:
    """`lora.token_ids` with those tokens added. A run that has a checkpoint keeps its list."""
    job = inputs.job
    if inputs.resumes or not (job.lora.enabled and job.model.pretrained and corpus.added_input_ids):
        return job.lora.token_ids
    tables = BaseTables(inputs.source, job.debug.seed)
    written = [] if inputs.architecture.score_labels else corpus.added_label_ids
    found = {*job.lora.token_ids, *_custom_tokens(inputs, written)}
    found |= _unreadable(tables, [token for token in corpus.added_input_ids if token not in found])
    found |= _unwritable(tables, [token for token in written if token not in found])
    return with_trained_tokens(job, inputs.architecture, found).lora.token_ids


def _custom_tokens(inputs: Inputs, ids: list[int]) -> set[int]:
    """The tokens that were appended to the vocabulary, and that the chat format does not use.

    Someone added them for this data. Their vectors may be random, which no test could tell.
    """
    tokenizer = inputs.tokenizer
    assert tokenizer
    first_appended = tokenizer.backend.get_vocab_size(with_added_tokens=False)
    chat_format = [encoder.chat_template or "" for encoder in encoders(inputs)]
    chat_format += tokenizer.named.values()
    custom = {
        token
        for text, token in tokenizer.added.items()
        if token >= first_appended and text.strip() and not any(text in t for t in chat_format)
    }
    return custom.intersection(ids)


def _unreadable(tables: BaseTables, ids: list[int]) -> set[int]:
    """The tokens whose embedding is blank, or is like that of another of `ids`."""
    if not ids:
        return set()
    vectors = tables.vectors(EMBEDDING, ids)
    usual_norm = next(tables.blocks(EMBEDDING)).norm(dim=1).median()
    blank = vectors.norm(dim=1) < BLANK_NORM * usual_norm
    return set(torch.tensor(ids)[blank | (_count_twins(vectors, vectors) > 1)].tolist())


def _unwritable(tables: BaseTables, ids: list[int]) -> set[int]:
    """The tokens whose vector in the head is like any other token's, or like the mean vector.

    The mean is what Transformers gives a token when it resizes a model.
    """
    if not ids:
        return set()
    vectors = tables.vectors(HEAD, ids)
    twins, total = torch.zeros(len(ids)), torch.zeros(1, vectors.shape[1])
    for block in tables.blocks(HEAD):
        twins += _count_twins(vectors, block)
        total += block.sum(0)
    twins += _count_twins(vectors, total / tables.shape[0])
    return set(torch.tensor(ids)[twins > 1].tolist())  # Each vector is its own twin.


def _count_twins(vectors: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (torch.cdist(vectors, others) <= TWIN_DISTANCE * vectors.norm(dim=1)[:, None]).sum(1)
