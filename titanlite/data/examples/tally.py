"""What happened to the rows of a data set on their way to becoming examples."""

from dataclasses import dataclass, field

from titanlite.errors import JobError

MAX_UNANSWERED_SHARE = 0.1
MAX_UNUSABLE_SHARE = 0.01
MAX_LISTED_FIELDS = 12


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


@dataclass
class RowTally:
    """`Encoder.encode` adds to it. `vars(tally)` is JSON, and `RowTally(**that)` restores it."""

    rows: int = 0
    unanswered: int = 0
    """Rows that were left out because they have no answer to train on."""
    first_unanswered: str = ""
    """The place of the first of them."""
    split: int = 0
    """Conversations that became several examples."""
    unread: list[str] = field(default_factory=list)
    """The first few columns and message keys that had no effect on any token."""
    unprompted: int = 0
    """Conversations in which the user says nothing."""
    unusable: int = 0
    """Pairs and labelled rows that were left out because they teach nothing."""
    first_unusable: str = ""
    """The place of the first of them, and what is wrong with it."""
    cut: int = 0
    """Groups that `data.truncate` shortened."""
    cut_away: int = 0
    """Groups that were left out, because cutting them left no answer, or two equal ones."""
    first_cut_away: str = ""

    def add(self, later: "RowTally") -> None:
        self.rows += later.rows
        self.unanswered += later.unanswered
        self.first_unanswered = self.first_unanswered or later.first_unanswered
        self.split += later.split
        self.unprompted += later.unprompted
        self.unusable += later.unusable
        self.first_unusable = self.first_unusable or later.first_unusable
        self.cut += later.cut
        self.cut_away += later.cut_away
        self.first_cut_away = self.first_cut_away or later.first_cut_away
        self.unread = sorted({*self.unread, *later.unread})[: MAX_LISTED_FIELDS + 1]

    def check(self, name: str, held_out: bool = False) -> None:
        """Stop the job if so many rows are faulty that the data is probably read wrongly.

        The few rows of a holdout say little about the set, so they are judged less strictly.
        """
        if self.unanswered > MAX_UNANSWERED_SHARE * self.rows:
            raise JobError(
                f"{self.unanswered:,} of {self.rows:,} rows of {name} have no answer to train on, "
                f"which is more than a tenth. The first is {self.first_unanswered}. Check that "
                "the answers are in the column that is read, or remove these rows."
            )
        if self.unusable > MAX_UNUSABLE_SHARE * self.rows and (
            not held_out or self.unusable == self.rows
        ):
            raise JobError(
                f"{self.first_unusable}. In all, {self.unusable:,} of {self.rows:,} rows of {name} "
                "cannot be trained on, which is more than one in a hundred. Check that the right "
                "columns are read, or remove these rows."
            )
        if self.cut_away > self.rows / 2 and (not held_out or self.cut_away == self.rows):
            raise JobError(
                f"data.truncate cuts the answers off {self.cut_away:,} of {self.rows:,} rows of "
                f"{name}. The first is {self.first_cut_away}. Raise training.seq_len."
            )
        if self.unprompted == self.rows > 0 and not held_out:
            raise JobError(
                f"Every row of {name} has an empty prompt, so the model would learn to answer "
                "empty messages. Name the column that holds the prompt in data.prompt, or train "
                "on the answers as documents with data.text."
            )

    def summary(self) -> str:
        """Clauses to append to a data set's line in the summary. Usually there are none."""
        clauses = []
        if self.unanswered:
            rows = _rows(self.unanswered)
            clauses.append(f"left out {rows} with no answer (first: {self.first_unanswered})")
        if self.unusable:
            clauses.append(f"left out {_rows(self.unusable)} (first: {self.first_unusable})")
        if self.cut:
            clauses.append(f"cut {_rows(self.cut)}")
        if self.cut_away:
            clauses.append(
                f"left out {_rows(self.cut_away)} whose answers were cut off "
                f"(first: {self.first_cut_away})"
            )
        if self.split:
            conversations = f"{self.split:,} conversation{'s' * (self.split != 1)}"
            clauses.append(f"split {conversations} so that each answer follows its own prompt")
        if self.unread:
            names = ", ".join(f"{name!r:.40}" for name in self.unread[:MAX_LISTED_FIELDS])
            more = " and others" if len(self.unread) > MAX_LISTED_FIELDS else ""
            clauses.append(f"fields not read: {names}{more}")
        return "".join(f"; {clause}" for clause in clauses)
