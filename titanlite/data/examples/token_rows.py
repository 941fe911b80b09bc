"""Rows that are already tokenized: `input_ids`, and the columns that say what is trained."""

from typing import Any, NamedTuple

import numpy as np

from titanlite.data.batch import IGNORE
from titanlite.data.examples.columns import RowError, is_blank, parsed

_LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask", "loss_scale")
_PER_TOKEN = ("labels", "attention_mask", "position_ids", *_LOSS_MASKS)
TOKEN_COLUMNS = ("input_ids", "seq_lengths", *_PER_TOKEN)


class TokenRow(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    starts: list[int]
    """Where the second and later examples start, in a row that is already packed."""


def read_token_row(cells: dict[str, Any], vocab_size: int) -> TokenRow:
    ids = _numbers(cells, "input_ids")
    given = {
        name: _numbers(cells, name) for name in _PER_TOKEN if cells.get(name) not in (None, "")
    }
    for name, values in given.items():
        if len(values) != len(ids):
            raise RowError(f"`{name}` must be as long as `input_ids`.")
    labels = given.get("labels", ids)
    for name in (name for name in _LOSS_MASKS if name in given):
        if not np.isin(given[name], (0, 1)).all():
            raise RowError(f"`{name}` must hold only 0 and 1: a token is either trained or not.")
        labels = np.where(given[name], labels, IGNORE)

    example_numbers = _example_numbers(cells, given, len(ids))
    if "attention_mask" in given:
        real = given["attention_mask"] != 0
        ids, labels, example_numbers = ids[real], labels[real], example_numbers[real]
    for name, tokens in (("input_ids", ids), ("labels", labels[labels != IGNORE])):
        if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
            raise RowError(
                f"`{name}` holds {outside[0]}, but the model's embedding table has the ids "
                f"0 to {vocab_size - 1}. Was the data tokenized for another model?"
            )
    starts = (np.flatnonzero(example_numbers[1:] != example_numbers[:-1]) + 1).tolist()
    return TokenRow(ids.astype(np.int32), labels.astype(np.int32), starts)


def _example_numbers(cells: dict[str, Any], given: dict[str, np.ndarray], count: int) -> np.ndarray:
    """A number for each token, which changes where the next example of a packed row starts."""
    if not is_blank(cells.get("seq_lengths")):  # TRL's packing.
        lengths = _numbers(cells, "seq_lengths")
        if lengths.min() < 0 or lengths.max() > count or lengths.sum() != count:
            raise RowError("`seq_lengths` must add up to the length of `input_ids`.")
        return np.repeat(np.arange(len(lengths)), lengths)
    if "position_ids" in given:
        return np.cumsum(given["position_ids"] == 0)
    # LLaMA-Factory's and axolotl's packing numbers the examples in the mask: 1, 1, 2, 2, 2.
    return given.get("attention_mask", np.zeros(count, bool))


def _numbers(cells: dict[str, Any], name: str) -> np.ndarray:
    try:
        array = np.asarray(parsed(cells[name], f"`{name}`"))
    except ValueError:  # Lists of unequal lengths.
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in ("iubf" if name in _LOSS_MASKS else "iub"):
        raise RowError(f"`{name}` must be a list of one or more whole numbers.")
    return array if array.dtype.kind == "f" else array.astype(np.int64)
