import random

import numpy as np
import pytest
from tokenizers import normalizers

from tests.data.tokenizers import made
from titanlite.data.examples.labels import Labeller
from titanlite.data.tokenizers.load import load_tokenizer

BITS = ["the", " statement", " ", "\n\n", "é", "e\u0301", "🙂", "<|im_end|>", "<|im_", "42"]


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.Lowercase()])
def test_labels_from_token_lengths_equal_those_from_the_tokenizers_offsets(normalizer, tmp_path):
    folder = made.json_folder(tmp_path, change=lambda new: setattr(new, "normalizer", normalizer))
    tokenizer, draw = load_tokenizer(str(folder)), random.Random(0)
    texts = ["Rules é<|im_start|>" + "".join(draw.choices(BITS, k=12)) for _ in range(200)]
    edges = [sorted(draw.sample(range(len(text) + 1), 4)) for text in texts]
    spans = [[(a, b), (c, d)] for a, b, c, d in edges]
    expected = tokenizer.encode_spans(texts, spans)
    for (ids, labels), (same, trained) in zip(
        Labeller(tokenizer).label(texts, spans), expected, strict=True
    ):
        assert ids.tolist() == same.tolist()
        assert labels.tolist() == np.where(trained, same, -100).tolist()
