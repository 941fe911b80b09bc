"""The first code of a process on the null GPU. It runs the program, and writes the counts.

Python runs this folder as a script, so the program may come from any checkout of titanlite.
"""

import json
import runpy
import sys
from pathlib import Path

import counting

settings, program = json.loads(sys.argv[1]), sys.argv[2:]
sys.path[0] = "" if program[0] == "-m" else str(Path(program[0]).parent)
steps = counting.Steps(settings["step"], settings["kernels"])
try:
    if program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = program
        runpy.run_path(program[0], run_name="__main__")
finally:
    Path(settings["report"]).write_text(json.dumps(steps.report()))
