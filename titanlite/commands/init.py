"""Write an example job to start from.

    titanlite init smollm2_lora

The job goes to train_configs/ in the working folder, with the files that it extends and its data.
Existing job files are kept. It also writes job.schema.json, from which editors complete the keys.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from titanlite.config.files import read_layers
from titanlite.config.load import MINUS_ONE_IS_DEFAULT
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.files import write_text

TAKES_JOB = False
FOLDER = Path("train_configs")
SCHEMA = "job.schema.json"
PACKAGE = Path(__file__).parent.parent
# A wheel has the examples inside the package, and a checkout beside it.
EXAMPLES = PACKAGE / FOLDER if (PACKAGE / FOLDER).is_dir() else PACKAGE.parent / FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("example", nargs="?", default="debug_model", help="default: debug_model")
    parser.add_argument("--list", action="store_true", help="list the examples and write nothing")


def run(args: argparse.Namespace) -> None:
    paths = sorted(EXAMPLES.rglob("*.toml"))
    examples = {path.relative_to(EXAMPLES).with_suffix("").as_posix(): path for path in paths}
    if args.list:
        for name, path in examples.items():
            first_line = path.read_text(encoding="utf-8").partition("\n")[0]
            about = first_line[2:] if first_line.startswith("# ") else ""
            print(f"{name:{max(map(len, examples))}}  {about}".rstrip())
        return
    name = args.example.removesuffix(".toml").removeprefix(f"{FOLDER}/")
    if name not in examples:
        raise JobError(f"There is no example {name!r}. Choose from {', '.join(examples)}.")
    try:
        for path in _files_of(examples[name]):
            _copy(path.resolve().relative_to(EXAMPLES.resolve()))
        write_text(FOLDER / SCHEMA, json.dumps(editor_schema(), indent=1))
    except OSError as error:
        raise JobError(f"Cannot write {error.filename}: {error.strerror}.") from None
    print(f"Train it with: titanlite train {FOLDER / name}.toml")
    print("Other examples: titanlite init --list")


def _files_of(example: Path) -> list[Path]:
    layers = read_layers(example)
    values = [str(value) for layer in layers for value in layer.settings.values()]
    named = [EXAMPLES.parent / value for value in values if value.startswith(f"{FOLDER}/")]
    return [Path(layer.origin) for layer in layers] + [path for path in named if path.is_file()]


def _copy(name: Path) -> None:
    target, content = FOLDER / name, (EXAMPLES / name).read_bytes()
    if target.exists():
        print(f"Kept {target}, which is there already.")
        return
    if name.suffix == ".toml":
        content = f"#:schema ./{'../' * len(name.parent.parts)}{SCHEMA}\n".encode() + content
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    print(f"Wrote {target}")


def editor_schema() -> dict[str, Any]:
    """The job's JSON Schema, extended with the keys and values that only the loader handles."""
    schema = Job.model_json_schema()
    schema["properties"] |= {
        "extends": {"type": "string", "description": "A job file whose values are the defaults."},
        "unset": {"type": "array", "description": "Inherited keys or sections to leave out."},
    }
    for name in MINUS_ONE_IS_DEFAULT:
        section, key = name.split(".")
        title = type(getattr(Job(), section)).__name__
        schema["$defs"][title]["properties"][key]["anyOf"].append({"const": -1})
    return schema
