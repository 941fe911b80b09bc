"""Moved to `titanlite.launcher`."""

from titanlite.launcher import launch, rank_count, run_as_rank

__all__ = ["launch", "rank_count", "run_as_rank"]
