"""The ways in which published models lay out a tokenizer's files, against Transformers."""

import base64
import itertools
import json

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from tests.data.tokenizers import made
from tests.data.tokenizers.test_load import AWKWARD, WITH_SPECIAL, encoded
from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.errors import JobError

TEXTS = [*AWKWARD[::4], *WITH_SPECIAL, "the world of music", "a <new> b<more>", "e\u0301 2024"]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_as_transformers(folder):
    """The folder itself, and the one that is exported from it."""
    ours, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    expected = theirs(TEXTS).input_ids
    assert [[ours.bos_id] * ours.adds_bos + ids for ids in encoded(ours, TEXTS)] == expected
    assert (ours.eos_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))
    ours.save(folder / "export")
    exported = AutoTokenizer.from_pretrained(folder / "export")
    assert exported(TEXTS).input_ids == expected
    assert exported.batch_decode(expected) == theirs.batch_decode(expected)
    return ours


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model that, like Yi's, puts no space before the first word."""
    path = tmp_path_factory.mktemp("pieces") / "model"
    return made.sentencepiece_file(path, like_llama=True, add_dummy_prefix=False).read_bytes()


@pytest.mark.parametrize("prefix", [None, False])
def test_a_sentencepiece_model_with_older_settings_files(pieces, prefix, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": False,
        "add_prefix_space": prefix,
    }
    write(tmp_path, tokenizer_config=settings | {"additional_special_tokens": ["<more>"]})
    write(tmp_path, added_tokens={"<new>": 700})
    ours = assert_as_transformers(tmp_path)
    assert ours.decode(ours.encode("the world of music")) == "the world of music"


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_the_export_passes_the_sentencepiece_model_on_for_llama_cpp(pieces, model_type, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    load_tokenizer(str(tmp_path)).save(tmp_path)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "eos_token": "</s>"}
    write(tmp_path, tokenizer_config=settings)
    write(tmp_path, config={"model_type": model_type})
    assert_as_transformers(tmp_path).with_special_tokens(["<new>"]).save(tmp_path / "export")

    native = sentencepiece.SentencePieceProcessor(str(tmp_path / "export/tokenizer.model"))
    settings = json.loads((tmp_path / "export/tokenizer_config.json").read_text())
    assert settings["added_tokens_decoder"][str(native.vocab_size())]["content"] == "<new>"
    assert settings["add_prefix_space"] == (model_type == "llama")


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_and_merges_with_the_classes_own_stop_token(name, tmp_path):
    model = json.loads(made.byte_pairs())["model"]
    write(tmp_path, vocab=model["vocab"] | {"<|endoftext|>": len(model["vocab"])})
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")
    write(tmp_path, tokenizer_config={"tokenizer_class": name})
    assert_as_transformers(tmp_path)


def test_a_qwen2_model_splits_text_as_qwen_does_whatever_its_tokenizer_says(tmp_path):
    made.json_folder(tmp_path, adds_bos=False, unk_token=None)
    write(tmp_path, config={"model_type": "qwen2"})
    assert_as_transformers(tmp_path)


def test_a_tiktoken_file_takes_its_special_tokens_from_the_settings(tmp_path):
    made.tiktoken_file(tmp_path / "tokenizer.model")
    listed = {"900": "<|im_end|>", "902": "<new>"}
    listed = {number: {"content": text, "special": True} for number, text in listed.items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    write(tmp_path, tokenizer_config=settings | {"added_tokens_decoder": listed})
    assert_as_transformers(tmp_path)
    assert not (tmp_path / "export/tokenizer.model").exists()


def ranks_file(path, size):
    """Every byte, then `12`, then filler that no text here contains."""
    filler = map(bytes, itertools.product(range(128, 192), repeat=3))
    tokens = itertools.chain((bytes([byte]) for byte in range(256)), [b"12"], filler)
    lines = (b"%s %d\n" % (base64.b64encode(t), n) for n, t in zip(range(size), tokens))  # noqa: B905
    path.write_bytes(b"".join(lines))
    return str(path)


def test_a_published_tiktoken_vocabulary_does_not_get_llama_3s_pattern(tmp_path):
    qwen = load_tokenizer(ranks_file(tmp_path / "ranks", 151_643))
    assert qwen.encode("12<|im_end|>") == [*b"12", 151_645]
    assert (qwen.eos_id, qwen.adds_bos) == (151_643, False)
    with pytest.raises(JobError, match=r"r50k_base.*tokenizer\.json"):
        load_tokenizer(ranks_file(tmp_path / "ranks", 50_256))


def test_a_stop_token_comes_from_the_models_config_and_is_never_picked_among_several(tmp_path):
    made.json_folder(tmp_path, eos_token=None, change=lambda b: b.add_tokens(["<|endoftext|>"]))
    with pytest.raises(JobError, match=r"names no stop token.*eos_token"):
        load_tokenizer(str(tmp_path))
    stop = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id("<|eom|>")
    write(tmp_path, generation_config={"eos_token_id": [stop, 0]})
    assert load_tokenizer(str(tmp_path)).eos_id == stop


def test_a_template_for_tools_in_a_file_of_its_own(tmp_path):
    theirs = AutoTokenizer.from_pretrained(made.json_folder(tmp_path))
    theirs.chat_template = {"default": "plain\n", "tool_use": "{{ tools[0].name }}\n"}
    theirs.save_pretrained(tmp_path)
    joined = load_tokenizer(str(tmp_path)).chat_template
    messages = [{"role": "user", "content": "a"}]
    for tools in (None, [{"name": "add"}]):
        expected = theirs.apply_chat_template(messages, tools, tokenize=False)
        assert theirs.apply_chat_template(messages, tools, None, joined, tokenize=False) == expected
