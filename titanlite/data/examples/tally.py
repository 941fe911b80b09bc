"""What happened to the rows of a data set on their way to becoming examples."""

from dataclasses import dataclass, field

from titanlite.errors import JobError

MAX_UNANSWERED_SHARE = 0.1
MAX_LISTED_FIELDS = 12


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

    def add(self, later: "RowTally") -> None:
        self.rows += later.rows
        self.unanswered += later.unanswered
        self.first_unanswered = self.first_unanswered or later.first_unanswered
        self.split += later.split
        self.unread = sorted({*self.unread, *later.unread})[: MAX_LISTED_FIELDS + 1]

    def check(self, name: str) -> None:
        """Stop the job if so many answers are missing that the data is probably read wrongly."""
        if self.unanswered > MAX_UNANSWERED_SHARE * self.rows:
            raise JobError(
                f"{self.unanswered:,} of {self.rows:,} rows of {name} have no answer to train on, "
                f"which is more than a tenth. The first is {self.first_unanswered}. Check that "
                "the answers are in the column that is read, or remove these rows."
            )

    def summary(self) -> str:
        """Clauses to append to a data set's line in the summary. Usually there are none."""
        clauses = []
        if self.unanswered:
            rows = f"{self.unanswered:,} row{'s' * (self.unanswered != 1)}"
            clauses.append(f"left out {rows} with no answer (first: {self.first_unanswered})")
        if self.split:
            conversations = f"{self.split:,} conversation{'s' * (self.split != 1)}"
            clauses.append(f"split {conversations} so that each answer follows its own prompt")
        if self.unread:
            names = ", ".join(f"{name!r:.40}" for name in self.unread[:MAX_LISTED_FIELDS])
            more = " and others" if len(self.unread) > MAX_LISTED_FIELDS else ""
            clauses.append(f"fields not read: {names}{more}")
        return "".join(f"; {clause}" for clause in clauses)
