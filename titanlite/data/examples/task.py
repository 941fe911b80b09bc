"""What the objective and the model need of a row's examples."""

from typing import Literal, NamedTuple

Kind = Literal["tokens", "pairs", "verdicts", "classes"]
"""What a row holds: text to predict, a chosen and a rejected answer, an answer that is marked good
or bad, or a text and its class. For all but the first, each row becomes one group of examples."""


class Task(NamedTuple):
    kind: Kind = "tokens"
    objective: str = "next_token"
    labels: tuple[str, ...] = ()
    """The names of the classes."""
    seq_len: int = 0
    positions: int | None = None
    """The number of the model's learned positions. None if it has no such limit."""

    @property
    def grouped(self) -> bool:
        return self.kind != "tokens"

    @property
    def scores_last_token(self) -> bool:
        return self.objective in ("classify", "reward")

    @property
    def noun(self) -> str:
        """The word in messages for what is packed as a whole."""
        return {"pairs": "pair", "verdicts": "row"}.get(self.kind, "example")

    def advice_for(self, length: int) -> str:
        """How to train on an example or a group of `length` tokens, more than `seq_len`."""
        if not self.grouped and self.positions and length > self.positions:
            return (
                f"It has {length:,} tokens, but the model has only {self.positions:,} positions. "
                "Shorten the long rows, or set data.truncate = true."
            )
        counted = {
            "pairs": "A pair's length counts its prompt twice, and both answers. ",
            "verdicts": "For KTO, a row's length counts its prompt twice. ",
        }
        return counted.get(self.kind, "") + (
            f"Set training.seq_len = {length} to hold it, or set data.truncate = true."
        )


TOKENS = Task()
