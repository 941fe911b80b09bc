"""Print, as JSON, the held-out answer loss of `model/` and of each PEFT folder that is named.

It uses Transformers and PEFT alone, so that no tool scores its own result.
"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def answer_loss(adapter: str | None) -> float:
    """The mean over the answers' tokens, each answer's closing token included."""
    tokenizer = AutoTokenizer.from_pretrained("model")
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    total, count = 0.0, 0
    for row in map(json.loads, Path("held_out.jsonl").read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_dict=False
        )
        answer = tokenizer.encode(row["completion"][0]["content"], add_special_tokens=False)
        ids = torch.tensor([*prompt, *answer, tokenizer.eos_token_id])
        logits = model(ids[None, :-1], logits_to_keep=len(answer) + 1).logits[0]
        total += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum")
        count += len(logits)
    return float(total / count)


if __name__ == "__main__":
    print(json.dumps([answer_loss(adapter) for adapter in [None, *sys.argv[1:]]]))
