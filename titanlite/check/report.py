"""The lines of the check's two tables."""

from titanlite.check.compare import TOLERANCES
from titanlite.check.run import Result

LINE = "{:<30}  {:<8}  {:<8}  {:>5}  {:>7}  {:>9}  {:>7}  {:>7}  {}"
HEADING = LINE.format(
    "path", "type", "compiled", "ranks", "loss", "grad norm", "update", "allowed", "result"
)
BANDWIDTHS = {"memory": "memory bandwidth", "link": "bandwidth between devices"}


def result_line(result: Result) -> str:
    case, figures = result.case, ["", "", "", ""]
    if result.errors:
        figures = [f"{x:.1e}" for x in (*result.errors, TOLERANCES[case.coarsest_type].update)]
    verdict = f"{result.verdict}: {result.reason}" if result.reason else result.verdict
    compiled = "yes" if case.compiled else "no"
    return LINE.format(case.name, case.precision, compiled, case.ranks, *figures, verdict)


def rate_line(name: str, rate: float) -> str:
    if name in BANDWIDTHS:
        return f"{BANDWIDTHS[name]:<30}  {rate / 1e9:>8,.1f} GB/s"
    return f"{'matmul, ' + name:<30}  {rate / 1e12:>8,.2f} TFLOP/s"
