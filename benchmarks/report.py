"""Writes the tables and the chart of the performance page from the files in `results/`."""

import json
from dataclasses import dataclass
from pathlib import Path

from workloads import WORKLOADS, muon_and_adamw

START, END = "<!-- benchmarks: start -->", "<!-- benchmarks: end -->"
UNMEASURED = "not measured"
COLUMNS = {
    "tokens_per_second": ("tokens/s", ",.0f"),
    "command_seconds": ("whole command, s", ".1f"),
    "first_step_seconds": ("first step, s", ".1f"),
    "training_seconds": ("training, s", ".1f"),
    "mfu": ("MFU, %", ".1f"),
    "memory_gib": ("peak GiB", ".1f"),
    "first_loss": ("first loss", ".3f"),
    "last_loss": ("last loss", ".3f"),
    "validation_loss": ("held-out loss", ".4f"),
    "gain": ("gain in held-out loss", ".4f"),
}


@dataclass(frozen=True)
class Target:
    work: str
    workload: str
    ours: str
    theirs: str
    ratio: float


UNSLOTH = "Unsloth, no checkpointing"
TARGETS = [
    Target("A, bfloat16", "a", "titanlite", UNSLOTH, 1.2),
    Target("A, our float8 against bfloat16", "a", "titanlite, float8", UNSLOTH, 1.7),
    Target("A, held to 24 GiB", "a", "titanlite, 24 GiB", "Unsloth, its checkpointing", 1.2),
    Target("A on Dolly", "a-dolly", "titanlite", "Unsloth", 2),
    Target("B, bfloat16", "b", "titanlite", "torchtitan", 1.15),
    Target("B, float8", "b", "titanlite, float8", "torchtitan, float8", 1.3),
    Target("Muon, size s, GPU", "muon-gpu", "Muon", "AdamW", 1.4),
    Target("Muon, 0.9M parameters, CPU", "muon-cpu", "Muon", "AdamW", 1.4),
    Target("C, answers", "c", "titanlite", "TRL, best", 2.9),
    Target("C, labels", "c-labels", "titanlite", "TRL, best", 7),
    Target("C, pairs", "c-pairs", "titanlite", "TRL, best", 3),
]


def speed_up(target: Target, results: dict) -> float | str:
    """How many times faster titanlite is, or why there is no such figure."""
    if target.workload not in results:
        return UNMEASURED
    runs, figure = results[target.workload]["runs"], results[target.workload]["figure"]
    if target.ours == "Muon":
        ours, theirs = muon_and_adamw(runs)
        if theirs and not ours:
            return "its loss was not reached"
    else:
        ours, theirs = runs.get(target.ours), runs.get(target.theirs)
    if not (ours and theirs):
        return UNMEASURED
    ratio = ours[figure] / theirs[figure]
    return ratio if figure == "tokens_per_second" else 1 / ratio


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _summary(results: dict) -> str:
    rows = []
    for target in TARGETS:
        ratio = speed_up(target, results)
        text = ratio if isinstance(ratio, str) else f"{ratio:.2f}x"
        rows.append([target.work, target.theirs, f"{target.ratio:g}x", text])
    first_step = "below" if "first-step" in results else UNMEASURED
    rows.append(["First step of A, compile cache cold / warm", "", "60 s / 20 s", first_step])
    return _table(["work", "against", "target", "titanlite's speed"], rows)


def _details(result: dict) -> str:
    runs = {
        label: run | {"first_loss": run["losses"][0], "last_loss": run["losses"][-1]}
        for label, run in result["runs"].items()
    }
    keys = [result["figure"], "first_loss", "last_loss", "validation_loss", "gain"]
    keys[1:1] = ["mfu", "memory_gib"] * (result["figure"] == "tokens_per_second")
    keys = [key for key in dict.fromkeys(keys) if any(run.get(key) for run in runs.values())]
    rows = [
        [label, *(format(run[key], COLUMNS[key][1]) if run.get(key) else "" for key in keys)]
        for label, run in runs.items()
    ]
    rows += [[label, "failed", *[""] * (len(keys) - 1)] for label in result["failed"]]
    versions = "; ".join(
        ", ".join(f"{package} {version}" for package, version in environment.items())
        for environment in result["versions"]
    )
    parts = [
        f"### {result['title']}",
        _table(["run", *(COLUMNS[key][0] for key in keys)], rows),
        _repeats(runs),
        _precision(runs) if {"float32", "bfloat16", "float8"} <= runs.keys() else "",
        f"{result['hardware']}; {versions}; {result['date']}. `{result['command']}`",
    ]
    return "\n\n".join(filter(None, parts))


def _repeats(runs: dict) -> str:
    spreads = [
        f"{label}: {', '.join(f'{value:.1f}' for value in run['repeats'])}"
        for label, run in runs.items()
        if len(run.get("repeats", ())) > 1
    ]
    return f"Each figure is the median run's. {'; '.join(spreads)}." if spreads else ""


def _precision(runs: dict) -> str:
    curves = zip(runs["float32"]["losses"], runs["bfloat16"]["losses"], strict=True)
    gap = max(abs(exact - rounded) for exact, rounded in curves)
    change = runs["float8"]["validation_loss"] / runs["bfloat16"]["validation_loss"] - 1
    return (
        f"At no step is bfloat16's loss more than {gap:.4f} from float32's. "
        f"Float8's held-out loss differs from bfloat16's by {change:+.2%}."
    )


def _chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, places = figure.subplots(), range(len(TARGETS))
    ratios = [speed_up(target, results) for target in TARGETS]
    lengths = [0 if isinstance(ratio, str) else ratio for ratio in ratios]
    bars = axes.barh([f"{t.work} / {t.theirs}" for t in TARGETS], lengths, color="#6baed6")
    axes.bar_label(bars, [r if isinstance(r, str) else f"{r:.2f}x" for r in ratios], padding=3)
    axes.scatter(
        [t.ratio for t in TARGETS], places, s=200, c="k", marker="|", label="target", zorder=3
    )
    axes.set(xlabel="titanlite's speed, as a multiple of the other's", ylim=(len(TARGETS), -1))
    axes.set_xlim(0, 1.15 * max(*lengths, *(t.ratio for t in TARGETS)))
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def write_report(folder: Path, page: Path) -> None:
    """Replace the page's text between the two markers, and save the chart beside the page."""
    files = {name: folder / f"{name}.json" for name in WORKLOADS}
    results = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    chart = page.with_suffix(".png")
    parts = [_summary(results), f"![titanlite's speed against the peers']({chart.name})"]
    if absent := [f"`{name}`" for name in WORKLOADS if name not in results]:
        parts.append(f"Workloads of `benchmarks/compare.py` {UNMEASURED}: {', '.join(absent)}.")
    parts += [_details(result) for result in results.values()]
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    before, after = text.partition(START)[0], text.partition(END)[2] or "\n"
    page.write_text(before + "\n\n".join([START, *parts, END]) + after, encoding="utf-8")
    _chart(results, chart)
