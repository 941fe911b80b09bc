"""What every command starts from: a job, where its model comes from, and its tokenizer."""

from dataclasses import dataclass

from titanlite.config.resolved import ResolvedJob
from titanlite.config.schema import Job
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.models.architecture import Architecture
from titanlite.models.source import ModelSource


@dataclass(frozen=True)
class Inputs:
    job: Job
    source: ModelSource
    tokenizer: Tokenizer | None
    resumes: bool = False
    """Whether the run continues from a checkpoint of its own."""

    @property
    def architecture(self) -> Architecture:
        return self.source.architecture


@dataclass(frozen=True)
class ResolvedInputs(Inputs):
    job: ResolvedJob
