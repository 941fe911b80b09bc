"""Run a Python program on the null GPU, and print what it counted.

python -m tests.null_gpu --card 4090 --ranks 2 -- -m titanlite train JOB.toml
"""

import argparse
import json
import sys

from tests.null_gpu.cards import CARDS
from tests.null_gpu.launch import run

parser = argparse.ArgumentParser("python -m tests.null_gpu", description=__doc__)
parser.add_argument("--card", choices=CARDS, default="H100")
parser.add_argument("--ranks", type=int, default=1, help="run alone, as rank 0 of this many")
parser.add_argument("--per-node", type=int, default=8, help="the most ranks on one machine")
parser.add_argument("--cards", type=int, default=1, help="for a program that starts its own ranks")
parser.add_argument("--memory-mib", type=int, help="in place of the card's own memory")
parser.add_argument("--taken-mib", type=int, default=0, help="memory that looks free, but is not")
parser.add_argument("--step", metavar="MODULE:NAME", help="the function that takes a step")
parser.add_argument("program", nargs="+", help="what would follow `python`")

report = run(**vars(parser.parse_args()), capture=False)
for number, counts in enumerate(report.steps, 1):
    print(f"step {number}: {json.dumps(counts)}")
print(f"total: {json.dumps(report.total)}")
sys.exit(report.status)
