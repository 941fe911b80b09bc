"""What the README of a Hub set says: the files of each split, and how to read them.

The `datasets` library interprets the README. The files then go through titanlite's own readers,
which keep cells as they were typed and can resume.
"""

import dataclasses
from typing import Any

from titanlite.data.reading.formats import suffixes
from titanlite.data.reading.rows import ReadOptions
from titanlite.errors import JobError
from titanlite.hub import quiet_client, temporary_fault

# These choose the files, tune speed, or convert types, which a cell read as typed does not need.
# With the last two, `datasets` skips broken input, where titanlite stops and names it.
IGNORED_SETTINGS = {
    *("name", "version", "data_dir", "data_files", "description", "features"),
    *("chunksize", "batch_size", "block_size", "use_threads", "engine", "memory_map", "verbose"),
    *("na_values", "keep_default_na", "na_filter", "true_values", "false_values", "thousands"),
    *("decimal", "float_precision", "date_format", "on_mixed_types", "newlines_in_values"),
    *("skip_blank_lines", "on_bad_lines", "on_bad_files"),
}


def card_splits(
    name: str, subset: str | None, commit: str | None
) -> tuple[dict[str, list[str]], ReadOptions]:
    """The files of each split of a Hub set or of its clone, and the options to read them with."""
    import datasets

    quiet_client()
    datasets.disable_progress_bars()
    try:
        config = datasets.load_dataset_builder(name, subset, revision=commit).config
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        if temporary_fault(error):
            raise
        reason = str(error).partition("Example of usage")[0].strip()
        raise JobError(
            f"Cannot open the data set {name} (a config is data.subset): {reason}"
        ) from error
    splits = {str(split): list(paths) for split, paths in config.data_files.items()}
    return splits, read_options(name, config, next(iter(splits.values()))[0])


def read_options(name: str, config: Any, first_file: str) -> ReadOptions:
    """Translate a `datasets.BuilderConfig`. A setting that cannot be followed stops the job."""
    settings = {
        field.name: value
        for field in dataclasses.fields(config)
        if (value := getattr(config, field.name)) != field.default
        and field.name not in IGNORED_SETTINGS
    }
    same_names = ("encoding", "field", "keep_linebreaks", "filters", "columns")
    options = {key: settings.pop(key) for key in same_names if key in settings}
    if hasattr(config, "sample_by"):  # `datasets` reads plain text by line unless told otherwise.
        options["sample_by"] = settings.pop("sample_by", "line")
    if hasattr(config, "sep"):
        options |= table_options(config, settings, is_tsv=suffixes(first_file)[0] == ".tsv")
    if settings:
        named = ", ".join(f"{key}: {value!r}" for key, value in settings.items())
        raise JobError(
            f"The README of {name} asks for {named}, which titanlite's readers cannot follow. "
            "Load the set with datasets.load_dataset, write it with save_to_disk, and name that "
            "folder in training.dataset."
        )
    return ReadOptions(**options)


def table_options(config: Any, settings: dict[str, Any], is_tsv: bool) -> dict[str, Any]:
    """The options of a CSV file, which are those of pandas. Removes them from `settings`."""
    options: dict[str, Any] = {"column_names": config.names}
    followed = ["names", "column_names"]
    if config.header in ("infer", 0, None):
        options["has_header"] = not config.names if config.header == "infer" else config.header == 0
        followed.append("header")
    if len(config.sep) == 1:
        # With a header and the usual delimiter, the header is trusted, as in a local file.
        usual = config.sep == ("\t" if is_tsv else ",") and options.get("has_header")
        options["delimiter"] = None if usual else config.sep
        followed += ["sep", "delimiter"]
    if isinstance(config.skiprows, int):
        options["skip_lines"] = config.skiprows
        followed.append("skiprows")
    options["quoted"] = config.quoting != 3  # csv.QUOTE_NONE
    for key in [*followed, "quoting"]:
        settings.pop(key, None)
    return options
