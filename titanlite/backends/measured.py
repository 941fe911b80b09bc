"""The rates that `titanlite check` measured on this machine, kept in the cache for the planner."""

import socket
from dataclasses import asdict, dataclass, field

from titanlite import cache


@dataclass(frozen=True)
class MeasuredRates:
    matmul_flops: dict[str, float] = field(default_factory=dict)
    """FLOP/s of one device on a large matmul, by type: "bfloat16" or "float32"."""
    link_bandwidth: float | None = None
    """Bytes a second that each device sends in a large collective (NCCL's "bus bandwidth")."""


def save_rates(device_name: str, rates: MeasuredRates) -> None:
    """`device_name` is `Hardware.name`. The rates replace any that were measured before."""
    with cache.notes("rates", _key(device_name)) as stored:
        stored.update(asdict(rates))


def load_rates(device_name: str) -> MeasuredRates:
    """Rates that were never measured are left out of the result."""
    if not (cache.cache_root() / "rates").exists():  # `plan` must work without a writable cache.
        return MeasuredRates()
    with cache.notes("rates", _key(device_name)) as stored:
        return MeasuredRates(**stored)


def _key(device_name: str) -> list[str]:
    return [socket.gethostname(), device_name]  # Different machines may share one cache.
