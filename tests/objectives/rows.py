"""Small random data files for each objective, and jobs that read them with the byte tokenizer."""

import random

from tests.tiny import reference_model, write_rows

VOCABULARY = 320
FILES = {"kto": "verdicts.jsonl", "classify": "classes.jsonl"}


def write_inputs(folder, count=30):
    """Writes a model into `folder / "bytes"`, and a data file of each kind."""
    draw = random.Random(0)

    def text(longest):
        return "".join(draw.choices("abcdefgh", k=draw.randint(2, longest)))

    reference_model("qwen3", folder / "bytes", vocab_size=VOCABULARY)
    pairs = [
        {
            "prompt": text(9) + "?",
            "chosen": "y" + text(8),
            "rejected": text(12),
            "margin": n % 3 / 2,
        }
        for n in range(count)
    ]
    write_rows(folder / "pairs.jsonl", pairs)
    verdicts = [
        {"prompt": text(9) + "?", "completion": text(8), "label": n % 3 > 0} for n in range(count)
    ]
    write_rows(folder / "verdicts.jsonl", verdicts)
    classes = [{"text": text(20), "label": draw.choice("xyz")} for _ in range(2 * count)]
    write_rows(folder / "classes.jsonl", classes)


def sections(folder, name, **more):
    """The sections for `tiny_job` of a job with the objective `name`."""
    own = {
        "model": {"pretrained": str(folder / "bytes"), "hf_assets_path": "bytes"},
        "training": {"dataset": str(folder / FILES.get(name, "pairs.jsonl")), "seq_len": 64},
        "objective": {"name": name},
        "data": {} if name == "classify" else {"chat": False},
    }
    return {key: own.get(key, {}) | more.get(key, {}) for key in own | more}
