"""Time titanlite and its peers on the same work, and write the performance page's tables.

python benchmarks/compare.py [WORKLOAD ...] [--only LABEL ...] [--peers PYTHON] [--small]

With no workload, it runs all that this machine can. Results are saved after every run, and those
of `--only` join the ones already saved, so a long workload can be split over several commands.

The peers live in an environment of their own: `trl peft` for the c workloads, `unsloth` for a and
a-dolly, and `torchtitan==0.2.2 torchao` for b.
"""

import argparse
import datetime
import itertools
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import PEERS, measure
from report import write_report
from workloads import WORKLOADS, Run, Workload

from titanlite.files import write_text

ROOT = Path(__file__).resolve().parent.parent
DOLLY = "databricks/databricks-dolly-15k"
PACKAGES = {
    "titanlite": ["titanlite", "torch"],
    "trl": ["trl", "transformers", "peft", "torch"],
    "unsloth": ["unsloth", "unsloth_zoo", "trl", "transformers", "peft", "torch"],
    "torchtitan": ["torchtitan", "torchao", "torch"],
}
ASK_VERSIONS = """import importlib.metadata as m, json
print(json.dumps({d.name.lower().replace("-", "_"): d.version for d in m.distributions()}))"""
ASK_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    """What a command prints. torch is queried this way, so that this process uses no GPU memory."""
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def versions(python: str, tool: str) -> dict:
    installed = json.loads(output_of(python, "-c", ASK_VERSIONS))
    if tool not in installed:
        sys.exit(f"{python} has no {tool}. Give the peers' Python with --peers.")
    return {name: installed[name] for name in PACKAGES[tool] if name in installed}


def cpu_name() -> str:
    if sys.platform != "linux":
        return f"{platform.processor()}, {os.cpu_count()} cores"
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def compare(name: str, args: argparse.Namespace, folder: Path, saved: Path) -> list[str]:
    """Run a workload in `folder`, and keep its results in `saved`. Returns the runs that failed."""
    workload = WORKLOADS[name](args)
    chosen = [run for run in workload.runs if not args.only or run.label in args.only]
    gpu = args.gpu and name.partition("-")[0] != "c" and name != "muon-cpu"
    result = starting_result(name, workload, chosen, args.gpu_name if gpu else cpu_name(), args)
    if args.only and saved.exists():
        result = joined(json.loads(saved.read_text()), result, args.only, saved)
    workload.prepare(folder)
    if (folder / "model").exists() and not any((folder / "model").glob("*.safetensors")):
        output_of(args.peers, PEERS / "random_weights.py", folder=folder)

    def save() -> None:
        if runs:
            write_text(saved, json.dumps(result, indent=1) + "\n")

    runs, adapters, failed, repeats = result["runs"], {}, [], defaultdict(list)
    follow_ups = [] if args.only else workload.more(runs)
    # The tools take turns, so that a slow spell of the machine does not fall on one of them.
    for number, run in enumerate(itertools.chain(chosen * args.repeats, follow_ups)):
        print(f"== {name}: {run.label}", file=sys.stderr)
        try:
            figures = measure(run, folder, f"run-{number}", args.peers, gpu)
        except (
            subprocess.CalledProcessError
        ):  # It may be out of memory. The other runs still count.
            failed.append(run.label)
            result["failed"].append(run.label)
        else:
            settings = dict(run.settings)
            if Path(settings.get("training.dataset", "")).is_absolute():
                settings["training.dataset"] = Path(settings["training.dataset"]).name
            repeats[run.label].append(figures)
            values = [each[workload.figure] for each in repeats[run.label]]
            median = repeats[run.label][values.index(statistics.median_low(values))]
            runs[run.label] = {"tool": run.tool, "settings": settings, **median, "repeats": values}
            adapters[run.label] = f"run-{number}/adapter"
        save()

    if name in ("c", "c-labels"):
        scores = output_of(args.peers, PEERS / "score.py", *adapters.values(), folder=folder)
        before, *losses = json.loads(scores)
        for label, loss in zip(adapters, losses, strict=True):
            runs[label] |= {"validation_loss": loss, "gain": before - loss}
        save()
    return failed


def starting_result(
    name: str, workload: Workload, chosen: list[Run], hardware: str, args: argparse.Namespace
) -> dict:
    """What the page says about a workload, before any run has been added."""
    has_peers = any(run.tool != "titanlite" for run in workload.runs)
    options = ["--peers PYTHON"] * has_peers + ["--pairs FILE"] * (name == "c-pairs")
    options += [f"--repeats {args.repeats}"] * (args.repeats > 1)
    return {
        "title": workload.title,
        "figure": workload.figure,
        "command": " ".join(["python benchmarks/compare.py", name, *options]),
        "date": datetime.date.today().isoformat(),
        "hardware": hardware,
        "versions": [
            versions(sys.executable if tool == "titanlite" else args.peers, tool)
            for tool in dict.fromkeys(run.tool for run in chosen)
        ],
        "runs": {},
        "failed": [],
    }


def joined(earlier: dict, new: dict, labels: list[str], saved: Path) -> dict:
    """`new`, with the earlier results of every run but those in `labels`."""
    for key in ("hardware", "title"):
        if earlier[key] != new[key]:
            sys.exit(
                f"{saved} has results for {earlier[key]!r}, which cannot be compared with ones for "
                f"{new[key]!r}. Move that file away, or run the whole workload."
            )
    return new | {
        "date": ", ".join(dict.fromkeys([*earlier["date"].split(", "), new["date"]])),
        "versions": earlier["versions"]
        + [v for v in new["versions"] if v not in earlier["versions"]],
        "runs": {label: run for label, run in earlier["runs"].items() if label not in labels},
        "failed": [label for label in earlier["failed"] if label not in labels],
    }


def path_or_name(name: str) -> str:
    """A path is made absolute, because the runs start in another folder."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--only", nargs="+", default=[], metavar="LABEL", help="just these runs of one workload")
    add("--peers", default=sys.executable, metavar="PYTHON", help="the peers' Python")
    add("--small", action="store_true", help="rehearse on tiny inputs; nothing is published")
    add("--report", action="store_true", help="only write the page, from the saved results")
    add(
        "--dolly",
        type=path_or_name,
        default=DOLLY,
        help="Dolly's rows, for c, c-labels and a-dolly",
    )
    add("--tokenizer", type=path_or_name, help="for a-dolly, in place of Qwen3's from the Hub")
    add("--text", type=path_or_name, default="python_docs", help="for precision and muon-cpu")
    add("--corpus", type=path_or_name, default="c4", help="70 million tokens or more, for muon-gpu")
    add("--repeats", type=int, default=1, metavar="N", help="run each N times; keep the median")
    add("--pairs", type=path_or_name, help="LLaMA-Factory's data/dpo_en_demo.json, for c-pairs")
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if args.only and len(args.workloads) != 1:
        parser.error("--only needs one workload, named before it")
    if not (peers := shutil.which(args.peers)):
        parser.error(f"--peers {args.peers} is not a program")
    args.peers = str(Path(peers).absolute())  # A resolved link would point outside its venv.
    return args


def main() -> int:
    args = parse()
    args.gpu_name = output_of(sys.executable, "-c", ASK_GPU)
    args.gpu = bool(args.gpu_name)
    possible = [n for n, make in WORKLOADS.items() if args.gpu or args.small or not make(args).gpu]
    if not args.pairs:
        if "c-pairs" in args.workloads:
            sys.exit("c-pairs needs its file. Name it with --pairs.")
        possible.remove("c-pairs")
    if impossible := set(args.workloads) - set(possible):
        sys.exit(f"No GPU was found for {', '.join(sorted(impossible))}. --small rehearses here.")
    if args.only:
        labels = [run.label for run in WORKLOADS[args.workloads[0]](args).runs]
        if unknown := [label for label in args.only if label not in labels]:
            sys.exit(f"{args.workloads[0]} has no run {unknown[0]!r}. Its runs are {labels}.")
    results, page = ROOT / "benchmarks" / "results", ROOT / "docs" / "performance.md"
    if args.small:
        results = ROOT / "outputs" / "rehearsal"
        page = results / page.name
    results.mkdir(parents=True, exist_ok=True)
    if args.small:
        page.write_text("A rehearsal on tiny stand-ins. These figures mean nothing.\n\n")

    failed = []
    for name in [] if args.report else args.workloads or possible:
        with tempfile.TemporaryDirectory() as folder:
            labels = compare(name, args, Path(folder), results / f"{name}.json")
        failed += [f"{name}: {label}" for label in labels]
    write_report(results, page)
    print(f"Wrote {page}", *(f"Failed, {label}" for label in failed), sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
