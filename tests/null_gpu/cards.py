"""The cards that the null GPU can pose as. The driver reads each field from the environment."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: int
    """The compute capability, as 90 for 9.0."""
    memory_mib: int
    """What CUDA reports as the card's total."""
    multiprocessors: int
    shared_kib: int
    """The most shared memory that one thread block can ask for."""
    threads: int
    """The most threads on one multiprocessor."""


# The limits are those of the table of compute capabilities in NVIDIA's CUDA programming guide.
CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 81090, 132, 227, 2048),
    "A100": Card("NVIDIA A100-SXM4-80GB", 80, 81050, 108, 163, 2048),
    "4090": Card("NVIDIA GeForce RTX 4090", 89, 24210, 128, 99, 1536),
    "T4": Card("Tesla T4", 75, 14900, 40, 64, 1024),
}
