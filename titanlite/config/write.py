"""The `job.toml` that a run leaves behind."""

from typing import Any

import tomli_w

from titanlite.config.keys import shown
from titanlite.config.schema import Job

JOB_FILE = "job.toml"
HEADER = "# Every setting of this run. Choices made for the hardware are comments.\n"


def job_toml(job: Job, hardware_choices: dict[str, Any]) -> str:
    """Text that loads to the same job, with `hardware_choices` left open for the next machine."""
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
    return "\n".join([HEADER, *sections])
