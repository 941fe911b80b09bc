"""The `job.toml` in which a run records its settings."""

import json
import os
from pathlib import Path
from typing import Any

import tomli_w

from titanlite.config.keys import shown
from titanlite.config.schema import Job

JOB_FILE = "job.toml"
_SIGNS_OF_A_RUN = (".lock", "metrics.jsonl", "checkpoint")
HEADER = "# Every setting of this run. Choices made for the hardware are comments.\n"
_WRITTEN_TO = "# While dump_folder is {}, it means the folder that holds this file.\n"


def job_toml(job: Job, hardware_choices: dict[str, Any]) -> str:
    """TOML that loads to the same job.

    `hardware_choices` become comments, so that another machine chooses them again.
    """
    # With `restart` in it, running the file would move this very run aside.
    document = job.model_dump(exclude_none=True, exclude={"job": {"restart"}})
    document["model"]["config"] = {
        name: "null" if value is None else value for name, value in job.model.config.items()
    }
    comments = dict.fromkeys(document, "")
    for name, value in hardware_choices.items():
        section, _, key = name.partition(".")
        document[section].pop(key, None)
        comments[section] += f"# {key} = {shown(value)}\n"
    sections = []
    for section, table in document.items():
        heading, _, keys = tomli_w.dumps({section: table}).partition("\n")
        sections.append(f"{heading}\n{comments[section]}{keys}")
    return "\n".join([HEADER + _WRITTEN_TO.format(json.dumps(job.job.dump_folder)), *sections])


def own_run_folder(path: Path, text: str, dump_folder: str) -> str | None:
    """If `path` is the `job.toml` of a run that was copied or moved, the folder that it is in now.

    The file still names the folder that it was written to, and training on there would change the
    original run. A `dump_folder` that the user has edited is left alone.
    """
    folder = (path.resolve() if path.is_symlink() else path).parent
    written_by_a_run = path.resolve().name == JOB_FILE and HEADER in text
    in_a_run = written_by_a_run and any((folder / name).exists() for name in _SIGNS_OF_A_RUN)
    # Release 0.1.0 did not write the second line.
    recorded = _WRITTEN_TO.partition("{")[0] in text
    edited = recorded and _WRITTEN_TO.format(json.dumps(dump_folder)) not in text
    moved = os.path.realpath(folder) != os.path.realpath(dump_folder)
    return str(folder) if in_a_run and moved and not edited else None
