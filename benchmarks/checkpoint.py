"""How long a save holds up training, beside a bare copy of the same state to host memory.

python benchmarks/checkpoint.py [--gib 2] [--device cuda] [--folder DIR]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from titanlite.config.schema import Checkpoint
from titanlite.models.shard import Shard
from titanlite.run.checkpoints.catalog import find
from titanlite.run.checkpoints.store import Checkpoints, load

TENSORS = 600  # About as many as a 24-layer model has, with AdamW's state.


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def host_buffers(state: dict[str, Shard]) -> list[torch.Tensor]:
    return [torch.empty(shard.shape) for shard in state.values()]


def copy(state: dict[str, Shard], buffers: list[torch.Tensor]) -> None:
    for buffer, shard in zip(buffers, state.values(), strict=True):
        buffer.copy_(shard.local)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2.0, help="the size of the state")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", help="on the disk to write to")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    shape = (max(1, round(args.gib * 2**30 / TENSORS / 4096)), 1024)
    state = {
        f"model.{number}": Shard.whole(torch.randn(shape, device=args.device))
        for number in range(TENSORS)
    }
    buffers = host_buffers(state)
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        background = Checkpoints(Path(folder, "a"), Checkpoint(keep_latest_k=1), None)
        settings = Checkpoint(keep_latest_k=1, async_mode="disabled")
        foreground = Checkpoints(Path(folder, "b"), settings, None)
        for step in range(args.repeats + 1):
            for name, *call in [
                ("bare copy to host memory", copy, state, buffers),
                ("background save: training waits", background.save, step, state, {}),
                ("background save: the write", background.wait),
                ("foreground save", foreground.save, step, state, {}),
                ("load", lambda: load(find(Path(folder, "a")), state)),
            ]:
                times.setdefault(name, []).append(seconds(*call))

    print(f"{args.gib:g} GiB in {TENSORS} tensors on {args.device}, torch {torch.__version__}\n")
    print(f"| seconds | first time | median of {args.repeats} more |\n| --- | --- | --- |")
    for name, (first, *later) in times.items():
        print(f"| {name} | {first:.3f} | {statistics.median(later):.3f} |")


if __name__ == "__main__":
    main()
