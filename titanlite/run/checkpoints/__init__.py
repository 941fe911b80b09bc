"""Checkpoints: finding them, their files, and saving while a run goes on."""
