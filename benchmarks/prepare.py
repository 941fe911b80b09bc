"""Compare `titanlite prepare` with the bare tokenizer. Also time a start from the token cache.

python benchmarks/prepare.py [--shape documents] [--megabytes 1000] [--tokenizer ID]
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from titanlite.data.tokenizers.load import load_tokenizer
from titanlite.data.workers import process_count

# The mean number of characters in a text of each shape.
SHAPES = {"documents": 2500, "short": 60, "chat": 800, "one-document": 10**6, "small-files": 1000}
BATCH_CHARACTERS = 2**22


def texts(shape: str, size: int) -> Iterator[str]:
    """`size` characters of English, as random stretches of Python's help topics."""
    english, rng = "\n".join(topics.values()) * 4, random.Random(0)
    while size > 0:
        length = rng.randrange(SHAPES[shape] // 4, SHAPES[shape] * 7 // 4)
        start = rng.randrange(len(english) - length)
        size -= length
        yield english[start : start + length]


def write_data(folder: Path, shape: str, size: int) -> Path:
    folder.mkdir()
    if shape == "small-files":
        for number, text in enumerate(texts(shape, size)):
            (folder / f"{number}.txt").write_text(text, encoding="utf-8")
    elif shape == "one-document":
        with (folder / "book.txt").open("w", encoding="utf-8") as file:
            file.writelines(texts(shape, size))
    else:
        with (folder / "rows.jsonl").open("w") as file:
            for text in texts(shape, size):
                half = len(text) // 2
                exchange = {"prompt": text[:half], "completion": text[half:] + "."}
                file.write(json.dumps(exchange if shape == "chat" else {"text": text}) + "\n")
    return folder


def time_bare_tokenizer(name: str, shape: str, size: int) -> tuple[float, float]:
    """Seconds and CPU seconds of the `tokenizers` library's fastest batch call on the same text."""
    tokenizer, seconds, cpu_seconds = load_tokenizer(name).backend, 0.0, 0.0
    rest = texts("documents" if shape == "one-document" else shape, size)
    count = BATCH_CHARACTERS // min(SHAPES[shape], SHAPES["documents"])
    while batch := list(itertools.islice(rest, count)):
        started, cpu_started = time.perf_counter(), time.process_time()
        tokenizer.encode_batch_fast(batch)
        seconds += time.perf_counter() - started
        cpu_seconds += time.process_time() - cpu_started
    return seconds, cpu_seconds


def prepare(folder: Path, data: Path, tokenizer: str) -> tuple[float, float, float]:
    """The whole command's seconds and CPU seconds, and the peak GB of its largest process."""
    job = folder / "job.toml"
    job.write_text('[model]\nname = "llama3"\nflavor = "debugmodel"\n')
    command = [sys.executable, "-m", "titanlite", "prepare", str(job)]
    command += ["--model.hf_assets_path", tokenizer, "--training.dataset", str(data)]
    started = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"TITANLITE_CACHE": str(folder / "cache")})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("titanlite prepare failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return time.perf_counter() - started, cpu_seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="documents")
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    size = int(args.megabytes * 1e6)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = write_data(folder / "tiny", "documents", 10_000)
        data = write_data(folder / "data", args.shape, size)
        prepare(folder, tiny, args.tokenizer)
        first, cpu, peak = prepare(folder, data, args.tokenizer)
        peak *= 1 + process_count(sum(file.stat().st_size for file in data.iterdir()))
        second, *_ = prepare(folder, data, args.tokenizer)
        second_tiny, tiny_cpu, _ = prepare(folder, tiny, args.tokenizer)
    bare, bare_cpu = time_bare_tokenizer(args.tokenizer, args.shape, size)
    print(f"{args.megabytes:g} MB of {args.shape}, {os.cpu_count()} cores, {args.tokenizer}")
    print(f"bare tokenizer    {bare:7.1f} s")
    print(
        f"prepare           {first:7.1f} s, {bare / first:.0%} of its speed, at most {peak:.2f} GB"
    )
    print(
        f"CPU time          {cpu:7.1f} s, of which {tiny_cpu:.1f} s to start; the bare tokenizer's "
        f"is {bare_cpu:.1f} s, or {bare_cpu / (cpu - tiny_cpu):.0%} of the rest"
    )
    print(f"a second start    {second:7.1f} s, and {second_tiny:.1f} s on a tiny file")


if __name__ == "__main__":
    main()
