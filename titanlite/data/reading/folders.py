"""Which files a local path, folder or glob means."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from titanlite.data.reading.dataset_cards import card_splits
from titanlite.data.reading.files import WHOLE, DataFile, chosen_split, local_file
from titanlite.data.reading.formats import FORMATS, PLAIN_TEXT, is_readable, suffixes
from titanlite.data.reading.rows import ReadOptions
from titanlite.errors import JobError
from titanlite.files import read_json

SPLIT_WORD = re.compile(
    "(?<![a-z])(?:(?P<train>train|training)|(?P<validation>validation|valid|val|dev)"
    "|(?P<test>test|testing|eval))(?![a-z])"
)
# Hidden files, editors' locks and backups, what Windows and Spark leave, and a set's own notes.
NOT_DATA = re.compile(
    r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|_success"
    r"|(readme|license|licence)(\.(md|rst|txt|text))?|dataset_infos?\.json",
    re.IGNORECASE,
)


def local_files(location: str, subset: str | None, wanted: Sequence[str]) -> list[DataFile]:
    """The files of the first of the `wanted` splits that `location` has."""
    path, options = Path(location).expanduser(), ReadOptions()
    if path.is_dir():
        paths, options = folder_files(path, subset, wanted)
    else:
        if subset and suffixes(location)[0] != ".xlsx":
            raise JobError(
                f'data.subset = "{subset}" needs a Hub set, a folder or an .xlsx file, '
                f"but {location} is none of them."
            )
        found = [path] if path.exists() else glob_files(path)
        paths, options = chosen_split(location, {WHOLE: found}, wanted), ReadOptions(sheet=subset)
    if not paths:
        raise JobError(f"{location} holds no data files. Their names must end in {FORMATS}.")
    return [local_file(path, options) for path in paths]


def glob_files(pattern: Path) -> list[Path]:
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    if found := data_only([match for match in matches if not match.is_dir()], str(pattern)):
        return found
    raise JobError(
        f"The data set {pattern} was not found: no file or folder matches it, looking from "
        f"{Path.cwd()}. Name a file, a folder, a glob, a Hub id (owner/name), python_docs or c4."
    )


def folder_files(
    folder: Path, subset: str | None, wanted: Sequence[str]
) -> tuple[list[Path], ReadOptions]:
    # `save_to_disk` writes the first kind of folder for several splits, and the second for one.
    if not subset and (folder / "dataset_dict.json").exists():
        names = read_json(folder / "dataset_dict.json")["splits"]
        split = chosen_split(str(folder), {name: folder / name for name in names}, wanted)
        return folder_files(split, None, [WHOLE])
    if not subset and all((folder / name).exists() for name in ("state.json", "dataset_info.json")):
        shards = read_json(folder / "state.json")["_data_files"]
        paths = [folder / shard["filename"] for shard in shards]
        return chosen_split(str(folder), {WHOLE: paths}, wanted), ReadOptions()
    card = folder / "README.md"
    if card.exists() and re.search(rb"(?m)^configs:", card.read_bytes()):  # A clone of a Hub set.
        splits, options = card_splits(str(folder.absolute()), subset, None)
        return [Path(name) for name in chosen_split(str(folder), splits, wanted)], options
    if subset:
        if not (folder / subset).is_dir():
            raise JobError(f'{folder} has no subset "{subset}": there is no folder of that name.')
        folder = folder / subset
    paths = data_only(sorted(files_below(folder), key=str), str(folder))
    return chosen_split(str(folder), named_splits(paths, folder, wanted), wanted), ReadOptions()


def files_below(folder: Path) -> list[Path]:
    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link would repeat its rows.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        paths += [Path(parent, name) for name in names]
    return paths


def data_only(paths: list[Path], location: str) -> list[Path]:
    """Leave out what is known not to be data. Any other file must be in a known format."""
    paths = [path for path in paths if not NOT_DATA.fullmatch(path.name)]
    if unknown := [path for path in paths if not is_readable(path.name)]:
        more = f" and {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        raise JobError(
            f"{location} holds files in no known format: {unknown[0]}{more}. Convert or move them, "
            f'or name only the data with a glob such as "{unknown[0].parent}/*.jsonl". '
            f"The known formats are {FORMATS}."
        )
    return paths


def named_splits(paths: list[Path], folder: Path, wanted: Sequence[str]) -> dict[str, list[Path]]:
    """A folder's files by the split that their names give, such as `test-01.csv` or `train/`."""
    splits: dict[str, list[Path]] = {}
    for path in paths:
        found = SPLIT_WORD.search(str(path.relative_to(folder)).lower())
        splits.setdefault((found and found.lastgroup) or WHOLE, []).append(path)
    unnamed = splits.get(WHOLE, [])
    if "train" not in splits:
        # Here `dev-questions.jsonl` is just a name, unless the job asks for that split.
        return {WHOLE: paths} if unnamed and WHOLE in wanted else {**splits, WHOLE: paths}
    if not unnamed:
        return splits
    # Among many articles, one called `train-travel.txt` is not a split.
    articles = all(suffixes(path.name)[0] in PLAIN_TEXT for path in paths)
    if articles and len(unnamed) > len(paths) / 2:
        return {WHOLE: paths}
    raise JobError(
        f"{folder} holds a train split, but also {unnamed[0].name}, whose name gives no split. "
        f'Rename or move it, or name the files with a glob such as "{folder}/*train*".'
    )
