"""Moved to `titanlite.files`."""

from titanlite.files import clear_leftovers, draft_of, publish, remove, unused_name

__all__ = ["clear_leftovers", "draft_of", "publish", "remove", "unused_name"]
