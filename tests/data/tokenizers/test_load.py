import base64
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.data.tokenizers import made
from titanlite.data.tokenizers import tokenizer as tokenizer_module
from titanlite.data.tokenizers.load import load_chat_template, load_tokenizer
from titanlite.errors import JobError

BITS = [
    *("the", " the", "The", "statement", " objects", "I'll", "DON'T", "12345", "3.14", "___", "=="),
    *(" ", "  ", "        ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\x00", "\u200b"),
    *("é", "ß", "ﬁ", "Ⅷ", "日本語", "Привет", "🙂", "👩‍🔬", "<", ">", '"', "."),
]
_random = random.Random(0)
AWKWARD = [
    "",
    *BITS,
    *made.TEXT[:20000].split("\n\n"),
    *("".join(_random.choices(BITS, k=_random.randint(2, 12))) for _ in range(500)),
]
WITH_SPECIAL = ["a</s>b <s> c", "<|begin_of_text|> a<|eot_id|>\n<|end_of_text|>", "<|im_end|>\n"]
KINDS = ["bytes", "json", "tiktoken", "llama2", "unigram"]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {
        "bytes": "bytes",
        "json": str(made.json_folder(folder / "json")),
        "tiktoken": str(made.tiktoken_file(folder / "ranks.model")),
        "llama2": str(made.sentencepiece_file(folder / "bpe.model", like_llama=True)),
        "unigram": str(made.sentencepiece_file(folder / "unigram.model", like_llama=False)),
    }


def encoded(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode_batch(texts)]


def assert_as_tiktoken(path):
    lines = Path(path).read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    places = {"<|begin_of_text|>": 0, "<|end_of_text|>": 1, "<|eot_id|>": 9}
    native = tiktoken.Encoding(
        "llama3",
        pat_str=TikTokenConverter().pattern,
        mergeable_ranks=ranks,
        special_tokens={token: len(ranks) + place for token, place in places.items()},
    )
    ours, texts = load_tokenizer(str(path)), AWKWARD + WITH_SPECIAL
    assert encoded(ours, texts) == [native.encode(text, allowed_special="all") for text in texts]
    assert (ours.bos_id, ours.eos_id) == (len(ranks), len(ranks) + 1)
    assert ours.vocab_size == len(ranks) + 256


def assert_as_sentencepiece(path, order=list):
    native, ours = sentencepiece.SentencePieceProcessor(str(path)), load_tokenizer(str(path))
    assert list(map(order, encoded(ours, AWKWARD))) == list(map(order, native.encode(AWKWARD)))
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (1, 2, native.vocab_size())


def test_bytes_are_their_own_ids():
    ours = load_tokenizer("bytes")
    assert encoded(ours, AWKWARD) == [list(text.encode()) for text in AWKWARD]
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (256, 257, 258)


def test_tiktoken_file_gives_tiktokens_ids(names):
    assert_as_tiktoken(names["tiktoken"])


def test_sentencepiece_bpe_gives_sentencepieces_ids(names):
    assert_as_sentencepiece(names["llama2"])


def test_sentencepiece_unigram_gives_sentencepieces_pieces(names):
    # A run such as `*****` scores the same whichever piece comes first; rounding picks the order.
    assert_as_sentencepiece(names["unigram"], order=sorted)


def test_real_files_give_their_libraries_ids(samples):
    assert_as_tiktoken(samples / "tokenizers/test_tiktoken.model")
    assert_as_sentencepiece(samples / "tokenizers/m.model")
    folder = samples / "tokenizers/hf_tokenizer"
    ours, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert encoded(ours, AWKWARD + WITH_SPECIAL) == theirs(AWKWARD + WITH_SPECIAL).input_ids
    assert (ours.eos_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))


@pytest.mark.parametrize("kind", KINDS[:4])
def test_decoding_gives_the_text_back(names, kind):
    ours = load_tokenizer(names[kind])
    assert [ours.decode(ids) for ids in ours.encode_batch(AWKWARD)] == AWKWARD


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("kind", KINDS)
def test_saved_folder_gives_the_same_ids_in_transformers_and_here(names, kind, family, tmp_path):
    ours, texts = load_tokenizer(names[kind]), AWKWARD[::5] + WITH_SPECIAL
    ours.save(tmp_path, chat_template="{{ messages }} é")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    theirs, again = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(str(tmp_path))
    assert theirs(texts).input_ids == [[ours.bos_id, *ids] for ids in encoded(ours, texts)]
    assert (theirs.eos_token_id, len(theirs)) == (ours.eos_id, ours.vocab_size)
    assert theirs.chat_template == again.chat_template == "{{ messages }} é"
    assert again.fingerprint == ours.fingerprint


@pytest.mark.parametrize("legacy", [True, False])
def test_folder_with_only_a_sentencepiece_model_is_read_as_transformers_reads_it(
    names, legacy, tmp_path
):
    shutil.copy(names["llama2"], tmp_path / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    config["eos_token"] = {"__type": "AddedToken", "content": "</s>"}
    config["added_tokens_decoder"] = {"700": {"content": "<|im_end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = load_tokenizer(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    texts = AWKWARD + WITH_SPECIAL
    assert ours.adds_bos
    assert encoded(ours, texts) == theirs(texts, add_special_tokens=False).input_ids


def test_gpt2_class_splits_text_as_transformers_does(tmp_path):
    def split_digits(backend):
        steps = [tokenizers.pre_tokenizers.Digits(), backend.pre_tokenizer]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    made.json_folder(tmp_path, False, split_digits, tokenizer_class="GPT2Tokenizer")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert encoded(load_tokenizer(str(tmp_path)), AWKWARD) == theirs(AWKWARD).input_ids


def test_a_word_pattern_of_the_files_own_is_kept(names, tmp_path):
    ours = load_tokenizer(names["tiktoken"])
    ours.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert encoded(load_tokenizer(str(tmp_path)), AWKWARD) == encoded(ours, AWKWARD)


def test_llama3s_original_folder_is_found(names, tmp_path):
    (tmp_path / "original").mkdir()
    shutil.copy(names["tiktoken"], tmp_path / "original/tokenizer.model")
    assert (
        load_tokenizer(str(tmp_path)).fingerprint == load_tokenizer(names["tiktoken"]).fingerprint
    )


def test_a_files_truncation_padding_and_dropout_change_nothing(names, tmp_path):
    def spoil(backend):
        backend.enable_truncation(4)
        backend.enable_padding(length=50)
        backend.model.dropout = 0.5

    spoiled = load_tokenizer(str(made.json_folder(tmp_path, change=spoil)))
    assert encoded(spoiled, AWKWARD) == encoded(load_tokenizer(names["json"]), AWKWARD)


def test_bos_is_added_only_where_the_tokenizer_adds_it(names, tmp_path):
    assert load_tokenizer(names["json"]).adds_bos
    assert not load_tokenizer(str(made.json_folder(tmp_path, adds_bos=False))).adds_bos


def test_tokenizer_json_alone_finds_its_stop_token(names, tmp_path, caplog):
    file = shutil.copy(f"{names['json']}/tokenizer.json", tmp_path / "mine.json")
    ours = load_tokenizer(str(file))
    assert ours.decode([ours.bos_id, ours.eos_id]) == "<s></s>"
    assert "names no stop token" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_long_text_is_tokenized_in_pieces_with_the_same_ids(names, kind, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "PIECE_CHARS", 700)
    monkeypatch.setattr(tokenizer_module, "BATCH_CHARS", 3000)
    ours = load_tokenizer(names[kind])
    texts = ["".join(AWKWARD), "short", "".join(made.TEXT[:9000].split()), "日本語" * 900]
    assert max(piece.stop - piece.start for piece in ours._pieces(0, texts[0])) < 3000
    assert encoded(ours, texts) == [ours.encode(text) for text in texts]
    [(ids, inside)] = ours.encode_spans(texts[:1], [[(650, 2500)]])
    whole = ours.backend.encode(texts[0])
    assert ids.tolist() == whole.ids
    assert inside.tolist() == [stop > 650 and start < 2500 for start, stop in whole.offsets]


def test_fingerprints_tell_tokenizers_apart_and_survive_pickling(names):
    loaded = [load_tokenizer(name) for name in names.values()]
    copies = [pickle.loads(pickle.dumps(tokenizer)) for tokenizer in loaded]
    assert len({tokenizer.fingerprint for tokenizer in loaded}) == len(names)
    assert [copy.fingerprint for copy in copies] == [one.fingerprint for one in loaded]


@pytest.mark.parametrize(
    "content", [b"", b"{ broken", b"{}", b"version https://git-lfs", b"AA== 0\n???", b"\x00\xff"]
)
def test_a_file_that_is_no_tokenizer_is_named(content, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(JobError, match=r"tokenizer\.model cannot be read as"):
        load_tokenizer(str(tmp_path))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(JobError, match="holds no tokenizer"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(JobError, match="does not exist"):
        load_tokenizer("assets/tokenizer.model")
    with pytest.raises(JobError, match="does not exist"):
        load_chat_template("assets/mine.jinja")
    with pytest.raises(JobError, match="holds no chat template"):
        load_chat_template(str(tmp_path))


def test_chat_template_comes_from_a_file_json_or_a_folder(tmp_path):
    made.json_folder(tmp_path, chat_template="old")
    assert load_chat_template(str(tmp_path / "tokenizer_config.json")) == "old"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfsaved on\r\nWindows")
    assert load_chat_template(str(tmp_path / "chat_template.jinja")) == "saved on\nWindows"
    assert load_chat_template(str(tmp_path)) == "saved on\nWindows"
