"""An encoder beside Transformers' tokenizer for the same folder."""

import itertools

from transformers import AutoTokenizer

from tests.data.tokenizers import made
from titanlite.config.schema import DataFormat
from titanlite.data.examples.encoder import Encoder
from titanlite.data.reading.rows import Row
from titanlite.data.tokenizers.load import load_tokenizer


class Pair:
    def __init__(self, folder, template=None, adds_bos=True, **format):
        if not (folder / "tokenizer.json").exists():
            made.json_folder(folder, adds_bos, chat_template=template)
        self.tokenizer = load_tokenizer(str(folder))
        self.encoder = Encoder(DataFormat(**format), self.tokenizer, self.tokenizer.vocab_size)
        self.theirs = AutoTokenizer.from_pretrained(folder)

    def examples(self, **values):
        return self.encoder.encode([Row(values, "rows.jsonl, line 7")])

    def example(self, **values):
        [example] = self.examples(**values)
        return example

    def shown(self, **values):
        """The text of each example, with brackets around what is trained."""
        texts = []
        for example in self.examples(**values):
            pairs = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
            runs = itertools.groupby(pairs, lambda pair: pair[1] != -100)
            parts = [(on, self.theirs.decode([token for token, _ in run])) for on, run in runs]
            texts.append("".join(f"⟦{text}⟧" if on else text for on, text in parts))
        return texts

    def text(self, example):
        return self.theirs.decode(example.input_ids)

    def trained(self, example):
        """The text of each run of trained tokens."""
        kept = example.labels != -100
        assert (example.labels[kept] == example.input_ids[kept]).all()
        runs = itertools.groupby(example.labels.tolist(), lambda label: label != -100)
        return [self.theirs.decode(list(run)) for trained, run in runs if trained]

    def reference(self, messages, **options):
        return self.theirs.apply_chat_template(messages, return_dict=False, **options)

    def checked(self, messages, tools=None, **options):
        """What is trained of a conversation, once its tokens are seen to be Transformers'."""
        example = self.example(messages=messages, tools=tools)
        assert example.input_ids.tolist() == self.reference(messages, tools=tools, **options)
        return self.trained(example)
