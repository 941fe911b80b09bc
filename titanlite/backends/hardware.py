"""Describes the devices that a plan is made for, from a driver's name or from `--devices`."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from titanlite.backends.cards import CARDS, Card, card_in_driver_name, name_in_table
from titanlite.backends.measured import MeasuredRates
from titanlite.errors import JobError

GPUS_PER_NODE = 8

# For each instance type: its ranks, and then each rank's GiB and bfloat16 TFLOP/s.
TRAINIUM = {
    "trn1.2xlarge": (2, 16, 95),
    "trn1.32xlarge": (32, 16, 95),
    "trn1n.32xlarge": (32, 16, 95),
    "trn2.3xlarge": (4, 24, 166.75),
    "trn2.48xlarge": (64, 24, 166.75),
    "trn3": (64, 36, 167.75),
}


@dataclass(frozen=True)
class Hardware:
    kind: Literal["cpu", "cuda", "neuron", "xla"]
    name: str
    count: int
    """The number of ranks in the whole job."""
    per_node: int
    memory_gib: float
    """Each rank's memory. On a CPU, that is its share of the host's."""
    peak_flops: float | None = None
    bfloat16: bool = True
    measured: MeasuredRates = field(default_factory=MeasuredRates)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Hardware":
        """The inverse of `dataclasses.asdict`, for a description that another rank has sent."""
        return replace(cls(**fields), measured=MeasuredRates(**fields["measured"]))

    @cached_property
    def card(self) -> Card | None:
        return card_in_driver_name(self.name) if self.kind == "cuda" else None

    @property
    def is_amd(self) -> bool:
        return bool(re.match(r"AMD |Radeon |MI\d|RX-|W\d", self.name))


def gpu_hardware(
    name: str, memory_gib: float, bfloat16: bool, count: int, per_node: int
) -> Hardware:
    return Hardware("cuda", name, count, per_node, memory_gib, peak_flops(name), bfloat16)


def trainium_hardware(
    kind: Literal["neuron", "xla"], instance: str, count: int, per_node: int
) -> Hardware:
    """Every instance of one generation (`trn1`, `trn2`) has the same chips."""
    gib = next(gib for name, (_, gib, _) in TRAINIUM.items() if name[:4] == instance[:4])
    return Hardware(kind, instance, count, per_node, gib, peak_flops(instance))


def peak_flops(device_name: str) -> float | None:
    """One rank's peak rate in bfloat16, or in float32 on a GPU that has no bfloat16.

    The name is the one that the driver or EC2 gives, such as `NVIDIA H100 80GB HBM3`.
    """
    if card := card_in_driver_name(device_name):
        return (card.bfloat16_teraflops or card.float32_teraflops) * 1e12
    for name, (_, _, teraflops_each) in TRAINIUM.items():
        if device_name.startswith(name[:4]):
            return teraflops_each * 1e12
    return None


def named_hardware(devices: str, nodes: int | None = None, device: str = "auto") -> Hardware:
    """Parse `8xH100`, `1x24GiB` or `trn1.32xlarge`. `device` is the value of `job.device`."""
    counted = re.fullmatch(r"([1-9]\d{0,5})\s*x\s*(.+)", devices.strip().lower())
    count, name = (int(counted[1]), counted[2]) if counted else (1, devices.strip().lower())
    if name in TRAINIUM:
        ranks, _, _ = TRAINIUM[name]
        if counted and nodes not in (None, count):
            raise JobError(f"--devices {devices} is {count} nodes, but --nodes is {nodes}.")
        on_xla = name.startswith("trn1") or device == "xla"
        total = ranks * (nodes or count)
        return trainium_hardware("xla" if on_xla else "neuron", name, total, ranks)

    if nodes and count % nodes:
        raise JobError(f"--nodes {nodes} does not divide the {count} devices of --devices.")
    per_node = count // nodes if nodes else count
    if not nodes and count > GPUS_PER_NODE:
        per_node = math.gcd(count, GPUS_PER_NODE)
    if size := re.fullmatch(r"([1-9]\d*(?:\.\d+)?)\s*gi?b", name):
        return Hardware("cuda", f"{size[1]} GiB GPU", count, per_node, float(size[1]))
    if known := name_in_table(name):
        card = CARDS[known]
        return gpu_hardware(known, card.memory_gib, bool(card.bfloat16_teraflops), count, per_node)
    raise JobError(
        f"--devices {devices} is not known. Give a count and a GPU, as in 8xH100 "
        f"({', '.join(CARDS)}); a count and a size, as in 1x24GiB; or an instance "
        f"({', '.join(TRAINIUM)})."
    )
