"""Small tokenizers of each kind, trained on Python's own documentation."""

import base64
import json
from functools import cache
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

TEXT = "\n".join(list(topics.values())[:25])
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eom|>"]


@cache
def byte_pairs():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    return backend.to_str()


def json_folder(folder, adds_bos=True, change=None, **config):
    """A Hugging Face folder. Its stop token is also its pad token."""
    backend = tokenizers.Tokenizer.from_str(byte_pairs())
    backend.add_special_tokens(SPECIAL)
    steps = [processors.ByteLevel(trim_offsets=True)]
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        steps.append(processors.TemplateProcessing("<s> $A", special_tokens=bos))
    backend.post_processor = processors.Sequence(steps)
    if change:
        change(backend)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def tiktoken_file(path):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    vocab = json.loads(byte_pairs())["model"]["vocab"]
    lines = [
        b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.get, token))), rank)
        for token, rank in vocab.items()
    ]
    path.write_bytes(b"".join(lines))
    return path


def sentencepiece_file(path, like_llama, **options):
    llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
    }
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()),
            model_writer=file,
            vocab_size=700,
            num_threads=1,
            minloglevel=2,
            **(llama if like_llama else {}),
            **options,
        )
    return path
