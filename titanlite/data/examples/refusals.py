"""Messages for rows that cannot be trained as they are, each with a way to go on."""

from typing import Any

from titanlite.data.examples.columns import RowError, column_names, is_blank

_PREFERENCE_COLUMNS = (
    *("rejected", "rejected_response", "rejected_messages"),
    *("non_preferred_output", "non_preferred_completion"),
)
_VERDICT_COLUMNS = ("label", "kto_tag")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios", "objects")
REFUSED_COLUMNS = {*_PREFERENCE_COLUMNS, *_VERDICT_COLUMNS, *_MEDIA_COLUMNS, "completions"}
_BOOLEANS = ("true", "false")
_NO_PREFERENCES = "titanlite cannot train on preferences yet."


def refuse_preferences(cells: dict[str, Any]) -> None:
    if "completions" in cells and "labels" in cells:
        raise RowError(
            "`completions` and `labels` rate the steps of a solution, and titanlite cannot train "
            "on ratings. Save the good solutions as `prompt` and `completion`."
        )
    for name in _PREFERENCE_COLUMNS:
        if not is_blank(cells.get(name)):
            raise RowError(
                f"`{name}` holds a disliked answer, and {_NO_PREFERENCES} To train on the "
                f"preferred answers alone, {_advice_for_preferred(cells, name)}"
            )


def _advice_for_preferred(cells: dict[str, Any], rejected: str) -> str:
    chosen = cells.get("chosen")
    prompts = [n for n in ("prompt", "instruction", "question") if isinstance(cells.get(n), str)]
    if isinstance(chosen, str) and prompts and is_blank(cells.get("input")):
        prompt, response = prompts[0], "chosen"
    elif isinstance(chosen, list) and len(chosen) == 2 and "content" in str(chosen[0]):
        prompt, response = "chosen[-2].content", "chosen[-1].content"
    else:
        return f"save them as `messages`, without `{rejected}`."
    return f'set:\n\n[data]\nprompt = "{{{{ {prompt} }}}}"\nresponse = "{{{{ {response} }}}}"'


def refuse_verdicts_and_media(cells: dict[str, Any]) -> None:
    """Columns that change what a conversation means. Beside a document they are only metadata."""
    for name in _VERDICT_COLUMNS:
        if isinstance(value := cells.get(name), bool | str) and str(value).lower() in _BOOLEANS:
            raise RowError(
                f"`{name}` marks answers as liked or disliked, and {_NO_PREFERENCES} Keep only "
                f"the rows where it is true, and remove the column `{name}`."
            )
    for name in _MEDIA_COLUMNS:
        if not is_blank(cells.get(name)):
            raise RowError(
                f"the row has `{name}`, and only text can be trained. If the answers do not "
                "depend on it, remove that column."
            )


def unknown_shape(values: dict[str, Any]) -> RowError:
    cells = [
        "{{ " + (name if str(name).isidentifier() else f"row[{name!r}]") + " }}"
        for name, value in values.items()
        if value != "" and "rejected" not in str(name).lower()
    ] or ["{{ column }}"]
    return RowError(
        f"the columns {column_names(values)} are of no shape that titanlite knows. Say in the job "
        f'file what to train on, starting from:\n\n[data]\nprompt = "{cells[0]}"\n'
        f'response = "{cells[-1]}"\n\nor, to train on every token:\n\n[data]\ntext = "{cells[0]}"'
    )
