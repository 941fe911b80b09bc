"""What every command starts from: a job, where its model comes from, and its tokenizer."""

from dataclasses import dataclass
from functools import cached_property

from titanlite.config.resolved import ResolvedJob
from titanlite.config.schema import Job
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.models.architecture import Architecture
from titanlite.models.source import ModelSource

# These compare two passes through the model, so dropout would only add noise. TRL turns it off too.
NO_DROPOUT = ("dpo", "simpo", "orpo", "kto", "reward")


def score_labels(job: Job) -> list[str] | None:
    """The names of the score head's outputs, or None if the job trains a language head."""
    if job.objective.name == "classify":  # Until the data has been read, assume two classes.
        return getattr(job.data, "labels", None) or ["LABEL_0", "LABEL_1"]
    return ["reward"] if job.objective.name == "reward" else None


@dataclass(frozen=True)
class Inputs:
    job: Job
    source: ModelSource
    tokenizer: Tokenizer | None
    resumes: bool = False
    """Whether the run continues from a checkpoint of its own."""

    @cached_property
    def architecture(self) -> Architecture:
        """The model that the job trains: the source's, with the head that the objective needs."""
        changes: dict[str, object] = {"uses_dropout": self.job.objective.name not in NO_DROPOUT}
        if labels := score_labels(self.job):
            changes |= {"score_labels": labels, "tie_word_embeddings": False}
        return self.source.architecture.model_copy(update=changes)


@dataclass(frozen=True)
class ResolvedInputs(Inputs):
    job: ResolvedJob
