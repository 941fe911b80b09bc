"""What every command starts from: a job, where its model comes from, and its tokenizer."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from titanlite.config.resolved import ResolvedJob
from titanlite.config.schema import Job
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.files import read_json
from titanlite.models.architecture import Architecture
from titanlite.models.peft import score_count
from titanlite.models.read_config import read_architecture, unnamed_labels
from titanlite.models.source import ModelSource

# These compare two passes through the model, so dropout would only add noise. TRL turns it off too.
NO_DROPOUT = ("dpo", "simpo", "orpo", "kto", "reward")


def score_labels(job: Job) -> list[str] | None:
    """The names of the score head's outputs, or None if the job trains a language head."""
    if job.objective.name == "classify":
        return job.objective.labels
    return ["reward"] if job.objective.name == "reward" else None


def inherited_labels(job: Job, source: ModelSource) -> list[str] | None:
    """The labels of the score head that the job starts from: its adapter's, or else its base's."""
    if not (job.lora.adapter and (count := score_count(job.lora.adapter))):
        return source.architecture.score_labels
    path = Path(job.lora.adapter, "config.json")
    if path.is_file():
        labels = read_architecture(read_json(path), origin=str(path)).score_labels
    else:
        labels = source.architecture.score_labels
    return labels if labels and len(labels) == count else unnamed_labels(count)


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
