"""LoRA on `model/` and `data.jsonl` with TRL's SFTTrainer or DPOTrainer, plain or under Unsloth.

python trainers.py trl|unsloth FOLDER SETTINGS_JSON. It writes FOLDER/metrics.jsonl.
"""

import json
import sys
import time
from pathlib import Path

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def unsloth_model(lora: dict, longest: int, recompute: bool) -> dict:
    from unsloth import FastLanguageModel  # It patches TRL, so it is imported first.

    checkpointing = {"use_gradient_checkpointing": "unsloth" if recompute else False}
    model, tokenizer = FastLanguageModel.from_pretrained(
        "model", max_seq_length=longest, load_in_4bit=False, **checkpointing
    )
    model = FastLanguageModel.get_peft_model(model, **lora, **checkpointing)
    return {"model": model, "processing_class": tokenizer}


def trl_model(lora: dict) -> dict:
    from peft import LoraConfig

    return {"model": "model", "peft_config": LoraConfig(task_type="CAUSAL_LM", **lora)}


def record_steps(trainer, path: Path) -> None:
    """Tokens are counted here, without padding: Unsloth replaces the code where TRL counts them."""
    import torch
    from transformers import TrainerCallback

    training_step, counts, start = trainer.training_step, [], time.perf_counter()

    def counted_step(model, inputs, *args, **kwargs):
        mask = inputs.get("attention_mask")
        counts.append(inputs["input_ids"].numel() if mask is None else mask.sum())
        return training_step(model, inputs, *args, **kwargs)

    class Recorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" not in logs:
                return
            counts[:] = [int(sum(counts))]
            record = {"step": state.global_step, "loss": float(logs["loss"]), "tokens": counts[0]}
            record["elapsed"] = time.perf_counter() - start  # Reading the loss waited for the GPU.
            if torch.cuda.is_available():
                record["memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
            with path.open("a") as file:
                print(json.dumps(record), file=file)

    trainer.training_step = counted_step
    trainer.add_callback(Recorder())


def main(tool: str, folder: str, settings: dict) -> None:
    rank, recompute = settings.pop("rank"), settings.pop("recompute", True)
    lora = {"r": rank, "lora_alpha": 2 * rank, "target_modules": PROJECTIONS}
    if tool == "unsloth":
        model = unsloth_model(lora, settings["max_length"], recompute)
    else:
        model = trl_model(lora)

    import torch
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    if not recompute:
        settings["gradient_checkpointing"] = False
    if not torch.cuda.is_available():
        settings["use_cpu"] = True  # Without it, bf16 is refused.
    rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
    pairs = "chosen" in rows[0]
    Config, Trainer = (DPOConfig, DPOTrainer) if pairs else (SFTConfig, SFTTrainer)
    config = Config(
        output_dir=folder,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = Trainer(args=config, train_dataset=Dataset.from_list(rows), **model)
    record_steps(trainer, Path(folder, "metrics.jsonl"))
    trainer.train()
    trainer.save_model(f"{folder}/adapter")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
