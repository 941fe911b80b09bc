"""Estimates a job's length, memory and speed, and chooses how to run it. No file imports torch."""
