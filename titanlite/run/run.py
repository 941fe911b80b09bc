"""A run in its folder: claiming it, resuming from it, saving to it and exporting the model."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from typing import Any

from titanlite.config.resolved import ResolvedJob
from titanlite.config.write import job_toml
from titanlite.errors import JobError
from titanlite.parallel.peers import Peers, host_group
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints.identity import READING_VERSION, changed_by_upgrade
from titanlite.run.checkpoints.store import Checkpoints
from titanlite.run.export.write import export, export_type, is_exported
from titanlite.run.folder import RunFolder
from titanlite.run.metrics import Progress
from titanlite.run.setup import Setup
from titanlite.run.summary import summary, upgrade_notice
from titanlite.run.trainer import Trainer
from titanlite.watch.summary import show_summary

log = logging.getLogger(__name__)

STATE_BYTES = 12  # For each trained value: its master and AdamW's two moments.


class Run:
    def __init__(self, setup: Setup, peers: Peers) -> None:
        self.setup, self.peers = setup, peers
        self.folder = RunFolder(self.job)
        self.saved = catalog.find(self.folder.checkpoints)
        self.progress = Progress()
        self.upgraded: list[str] = []
        """Which of "data" and "tokenizer" an earlier release read differently."""
        if self.saved:
            # Release 0.1.0 computed every token, and did not count them apart.
            stored = {"computed_tokens": self.saved.progress["tokens"]} | self.saved.progress
            names = stored.keys() & {key.name for key in fields(Progress)}
            self.progress = Progress(**{name: stored[name] for name in names})
            compare = setup.corpus.compare
            self.upgraded = changed_by_upgrade(self.job, setup.identity, self.saved, compare)
        if "data" in self.upgraded:
            self.progress.position = setup.corpus.nearest_position(self.progress.position)
        self.saved_step = self.progress.step
        settings, group = self.job.checkpoint, self.peers.group
        if settings.enable and settings.async_mode != "disabled":  # Its thread needs its own.
            group = host_group(self.job.comm.init_timeout_seconds)
        self.checkpoints = Checkpoints(self.folder.checkpoints, settings, group, self._described())

    @property
    def job(self) -> ResolvedJob:
        return self.setup.job

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.job.training.steps or self.is_out_of_patience

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.job.validation.patience
        return patience is not None and self.progress.validations_without_gain >= patience

    def count_validation(self, loss: float) -> None:
        """Call this before the step is saved, which makes its loss the one to beat."""
        if self.job.validation.patience is None:
            return
        count = 0 if self.checkpoints.is_best(loss) else self.progress.validations_without_gain + 1
        self.progress.validations_without_gain = count
        if self.is_out_of_patience:
            log.info("Stopping: the validation loss has not improved in %d validations.", count)

    def announce(self) -> None:
        """Make the last checks, write `job.toml` and show the summary."""
        job, count = self.job, self.setup.plan.work.sizes(1).model
        if self.saved and not self.saved.has_optimizer:
            raise JobError(
                f"{self.saved.path} holds no optimizer state (checkpoint.last_save_model_only), so "
                "the run cannot be extended. Name it in checkpoint.initial_load_path, with another "
                "job.dump_folder, to train on from its weights."
            )
        wide = job.lora.enabled or export_type(self.setup.inputs) == "float32"
        sizes = STATE_BYTES * count.trained, (4 if wide else 2) * count.trained
        self.folder.check_disk(job.training.steps, *sizes)
        text = job_toml(job, self.setup.plan.choices)
        self.folder.write_job_file(text)
        if job.job.print_config:
            log.info("%s", text)
        show_summary(summary(self.setup, self.saved))
        if job.lora.enabled and not job.model.pretrained:
            log.warning("LoRA on random weights is good for timing, and for nothing else.")

    def save(self, trainer: Trainer, validation_loss: float | None, last: bool) -> None:
        """Start saving the step in `progress`, which must have been read from the device."""
        settings, step = self.job.checkpoint, self.progress.step
        if not settings.enable or step == self.saved_step:
            return
        position = {
            k: v for part in self.peers.gather(self.progress.position) for k, v in part.items()
        }
        progress = asdict(self.progress) | {
            "position": position,
            "updates": round(trainer.engine.updates.item()),
            **self._described(),
        }
        state = trainer.engine.state(not (self.finished and settings.last_save_model_only))
        self.checkpoints.save(step, state, progress, validation_loss, last=last)
        self.saved_step = step

    def export_final(self) -> None:
        """Wait for the last save, and export it (or with `validation.patience`, the best one)."""
        self.checkpoints.wait()
        # The other ranks stay, because a launcher may stop all ranks once one has exited.
        self.peers.on_leader_without_timeout(self._export)

    def _described(self) -> dict[str, Any]:
        """What each checkpoint records about the run, for a later command to compare."""
        corpus, earlier = self.setup.corpus, self.saved.progress if self.saved else {}
        scored = [part.fingerprint for part in corpus.validation]
        return {
            "job": self.job.model_dump(mode="json"),
            # The weights that the run started from may have been deleted since.
            "identity": earlier.get("identity", {}) | self.setup.identity,
            "run_folder": str(self.folder.path.resolve()),
            "reading_version": READING_VERSION,
            "data_files": corpus.files_fingerprint,
            "data_was_reread": bool(self.upgraded or earlier.get("data_was_reread")),
            "validation_data": {"sets": scored, "batches": self.job.validation.steps},
        }

    def _export(self) -> None:
        saved = catalog.find(self.folder.checkpoints)
        if self.job.validation.patience and catalog.best_in(self.folder.checkpoints):
            saved = catalog.find(self.folder.checkpoints, "best")
            log.info("The validation loss was lowest at step %d.", saved and saved.step)
        if saved and self.job.checkpoint.enable and not is_exported(self.setup.inputs, saved):
            for folder in export(self.setup.inputs, saved):
                log.info("Wrote %s", folder)


@contextmanager
def claimed(setup: Setup, peers: Peers) -> Iterator[Run]:
    """Every rank enters; rank 0 holds the folder's lock for all."""
    with ExitStack() as stack:
        claim = RunFolder(setup.job).claim(setup.identity, setup.corpus.compare)
        peers.on_leader(lambda: stack.enter_context(claim))
        run = Run(setup, peers)
        if run.saved and (notice := upgrade_notice(setup, run.saved, run.upgraded)):
            log.warning("%s", notice)
        try:
            yield run
        finally:
            if peers.group is None:  # With other ranks, one that has failed would never answer.
                run.checkpoints.wait()
