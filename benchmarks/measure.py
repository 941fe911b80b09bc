"""Runs one tool as a separate command, and computes its figures from its `metrics.jsonl`."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import tomli_w
from workloads import Run

PEERS = Path(__file__).resolve().parent / "peers"
SCRIPTS = {"trl": "trainers.py", "unsloth": "trainers.py", "torchtitan": "titan.py"}
WARM_STEPS = 5


def job_file(settings: dict, path: Path) -> Path:
    sections: dict = {"job": {"dump_folder": path.stem}}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    path.write_text(tomli_w.dumps(sections), encoding="utf-8")
    return path


def measure(run: Run, folder: Path, name: str, peers: str, gpu: bool) -> dict:
    """The run writes to `folder/name`.

    It starts with an empty token cache, and shares a compile cache with the other runs in `folder`.
    """
    environment = os.environ | {
        "NGPU": "1",
        "TITANLITE_CACHE": str(folder / f"{name}-cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    if not gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if run.tool == "titanlite":
        job = job_file(run.settings, folder / f"{name}.toml")
        command = [sys.executable, "-m", "titanlite", "train", job]
    else:
        (folder / name).mkdir()
        environment |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
        command = [peers, PEERS / SCRIPTS[run.tool], run.tool, name, json.dumps(run.settings)]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
    seconds = time.perf_counter() - start
    lines = (folder / name / "metrics.jsonl").read_text().splitlines()
    return {"command_seconds": seconds} | figures([json.loads(line) for line in lines])


def figures(records: list[dict]) -> dict:
    """Speed, memory and losses, computed in the same way for every tool."""
    steps = [record for record in records if record["step"]]
    first, last = steps[0], steps[-1]
    result = {
        "steps": last["step"],
        "tokens": last["tokens"],
        "first_step_seconds": first["elapsed"],
        "memory_gib": max(record.get("memory_gib") or 0 for record in steps) or None,
        "losses": [record["loss"] for record in steps],
    }
    warm = [record for record in steps if record["step"] >= WARM_STEPS]
    if len(warm) > 1:
        tokens, seconds = (last[key] - warm[0][key] for key in ("tokens", "elapsed"))
        result["tokens_per_second"] = tokens / seconds
        result["mfu"] = _mean_mfu(warm)
    if "validation_loss" in last:
        # The first step compiles, so its time is replaced by the mean of the other steps'. The
        # last validation is not counted, because a step's time is recorded before it.
        seconds = (last["elapsed"] - first["elapsed"]) * last["step"] / (last["step"] - 1)
        result |= {"training_seconds": seconds, "validation_loss": last["validation_loss"]}
    return result


def _mean_mfu(records: list[dict]) -> float | None:
    if not records[-1].get("mfu"):
        return None
    work = sum(b["mfu"] * (b["elapsed"] - a["elapsed"]) for a, b in pairwise(records))
    return work / (records[-1]["elapsed"] - records[0]["elapsed"])
