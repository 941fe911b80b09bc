"""Messages for rows that cannot be trained as they are, each with a way to go on."""

from typing import Any

from titanlite.data.examples.columns import RowError, column_names, is_blank

REJECTED_COLUMNS = (
    *("rejected", "rejected_response", "rejected_messages"),
    *("non_preferred_output", "non_preferred_completion"),
)
VERDICT_COLUMNS = ("label", "kto_tag")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios", "objects")
REFUSED_COLUMNS = {*REJECTED_COLUMNS, *VERDICT_COLUMNS, *_MEDIA_COLUMNS, "completions"}
_BOOLEANS = ("true", "false")


def refuse_preferences(cells: dict[str, Any]) -> None:
    if "completions" in cells and "labels" in cells:
        raise RowError(
            "`completions` and `labels` rate the steps of a solution, and titanlite cannot train "
            "on ratings. Save the good solutions as `prompt` and `completion`."
        )
    for name in REJECTED_COLUMNS:
        if not is_blank(cells.get(name)):
            raise RowError(
                f"`{name}` holds a disliked answer, which next-token training cannot use. Set "
                'objective.name = "dpo" to learn from both answers. To train on the '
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


def verdict_column(cells: dict[str, Any]) -> str | None:
    """The column that marks the row as true or false, if it has one."""
    return next((n for n in VERDICT_COLUMNS if str(cells.get(n)).lower() in _BOOLEANS), None)


def refuse_verdicts(cells: dict[str, Any]) -> None:
    if name := verdict_column(cells):
        raise RowError(
            f'`{name}` marks answers as liked or disliked. Set objective.name = "kto" to learn '
            "from both kinds. To train on the liked answers alone, keep only the rows where it is "
            f"true, and remove the column `{name}`."
        )


def refuse_media(cells: dict[str, Any]) -> None:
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
        f'\n\nAdd label = "{cells[-1]}" below `text` to train a classifier.'
    )
