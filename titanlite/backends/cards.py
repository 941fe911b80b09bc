"""The GPUs that the planner knows, with the peak rates that their makers publish.

Matmul rates are for dense matrices with float32 accumulation, which is what training uses. On a
GeForce card that is half the rate with float16 accumulation, and a quarter of the sparse rate.
"""

import re
from typing import NamedTuple


class Link(NamedTuple):
    """What connects the GPUs of one machine."""

    name: str
    gigabytes_per_second: float
    """For one GPU, in each direction."""

    @property
    def is_pcie(self) -> bool:
        return self.name.startswith("PCIe")


class Card(NamedTuple):
    memory_gib: float
    """About what a program sees. The driver and error correction take the rest."""
    bfloat16_teraflops: float | None
    """None if the card has no bfloat16 matmul."""
    float32_teraflops: float
    memory_gigabytes_per_second: float
    link: Link


PCIE_3 = Link("PCIe 3", 16)
PCIE_4 = Link("PCIe 4", 32)
PCIE_5 = Link("PCIe 5", 64)
PCIE_4_X8 = Link("PCIe 4 x8", 16)
PCIE_5_X8 = Link("PCIe 5 x8", 32)

# A card that takes an optional NVLink bridge is listed without one.
CARDS = {
    "T4": Card(14.5, None, 8.1, 300, PCIE_3),
    "V100": Card(15.7, None, 15.7, 900, Link("NVLink", 150)),
    "V100-32GB": Card(31.7, None, 15.7, 900, Link("NVLink", 150)),
    "V100-PCIe": Card(15.7, None, 14, 900, PCIE_3),
    "V100-PCIe-32GB": Card(31.7, None, 14, 900, PCIE_3),
    "A10": Card(22, 125, 31.2, 600, PCIE_4),
    "A10G": Card(22, 70, 35, 600, PCIE_4),
    "A40": Card(44.3, 149.7, 37.4, 696, PCIE_4),
    "A100": Card(79, 312, 19.5, 2039, Link("NVLink", 300)),
    "A100-40GB": Card(39, 312, 19.5, 1555, Link("NVLink", 300)),
    "A100-PCIe": Card(79, 312, 19.5, 1935, PCIE_4),
    "A100-PCIe-40GB": Card(39, 312, 19.5, 1555, PCIE_4),
    "L4": Card(22, 121, 30.3, 300, PCIE_4),
    "L40": Card(44.3, 181, 90.5, 864, PCIE_4),
    "L40S": Card(44.3, 362, 91.6, 864, PCIE_4),
    "H100": Card(79, 989, 67, 3350, Link("NVLink", 450)),
    "H100-PCIe": Card(79, 756, 51, 2000, PCIE_5),
    "H100-NVL": Card(93, 835, 60, 3900, PCIE_5),
    "H200": Card(139, 989, 67, 4800, Link("NVLink", 450)),
    "H200-NVL": Card(139, 835, 60, 4800, PCIE_5),
    "B200": Card(178, 2250, 75, 7700, Link("NVLink", 900)),
    "RTX-3060": Card(11.6, 25.5, 12.7, 360, PCIE_4),
    "RTX-3060-Ti": Card(7.6, 32.4, 16.2, 448, PCIE_4),
    "RTX-3070": Card(7.6, 40.6, 20.3, 448, PCIE_4),
    "RTX-3070-Ti": Card(7.6, 43.5, 21.7, 608, PCIE_4),
    "RTX-3080": Card(9.6, 59.5, 29.8, 760, PCIE_4),
    "RTX-3080-Ti": Card(11.6, 68.2, 34.1, 912, PCIE_4),
    "RTX-3090": Card(23.6, 71, 35.6, 936, PCIE_4),
    "RTX-3090-Ti": Card(23.6, 80, 40, 1008, PCIE_4),
    "RTX-4060": Card(7.6, 30.2, 15.1, 272, PCIE_4_X8),
    "RTX-4060-Ti": Card(7.6, 44.1, 22.1, 288, PCIE_4_X8),
    "RTX-4060-Ti-16GB": Card(15.6, 44.1, 22.1, 288, PCIE_4_X8),
    "RTX-4070": Card(11.6, 58.3, 29.1, 504, PCIE_4),
    "RTX-4070-Super": Card(11.6, 71, 35.5, 504, PCIE_4),
    "RTX-4070-Ti": Card(11.6, 80.2, 40.1, 504, PCIE_4),
    "RTX-4070-Ti-Super": Card(15.6, 88.2, 44.1, 672, PCIE_4),
    "RTX-4080": Card(15.6, 97.5, 48.7, 717, PCIE_4),
    "RTX-4080-Super": Card(15.6, 104.4, 52.2, 736, PCIE_4),
    "RTX-4090": Card(23.6, 165.2, 82.6, 1008, PCIE_4),
    "RTX-5060": Card(7.5, 38.4, 19.2, 448, PCIE_5_X8),
    "RTX-5060-Ti": Card(7.5, 47.4, 23.7, 448, PCIE_5_X8),
    "RTX-5060-Ti-16GB": Card(15.5, 47.4, 23.7, 448, PCIE_5_X8),
    "RTX-5070": Card(11.5, 61.7, 30.9, 672, PCIE_5),
    "RTX-5070-Ti": Card(15.5, 87.9, 43.9, 896, PCIE_5),
    "RTX-5080": Card(15.5, 112.6, 56.3, 960, PCIE_5),
    "RTX-5090": Card(31.3, 209.5, 104.8, 1792, PCIE_5),
    "RTX-A4000": Card(15.6, 76.7, 19.2, 448, PCIE_4),
    "RTX-A5000": Card(23.6, 111.1, 27.8, 768, PCIE_4),
    "RTX-A6000": Card(47.4, 154.8, 38.7, 768, PCIE_4),
    "RTX-6000-Ada": Card(47.4, 364.2, 91.1, 960, PCIE_4),
    "RTX-PRO-6000": Card(94.9, 503.8, 126, 1792, PCIE_5),
    "RTX-PRO-6000-Max-Q": Card(94.9, 438.9, 109.7, 1792, PCIE_5),
    "MI210": Card(63.9, 181, 45.3, 1638, PCIE_4),
    "MI250X": Card(63.9, 191.5, 47.9, 1638, Link("Infinity Fabric", 50)),  # One of its two dies.
    "MI300X": Card(191, 1307, 163.4, 5300, Link("Infinity Fabric", 448)),
    "MI325X": Card(255, 1307, 163.4, 6000, Link("Infinity Fabric", 448)),
    "MI355X": Card(287, 2516, 157.3, 8000, Link("Infinity Fabric", 538)),
    "RX-7900-XT": Card(19.9, 103, 51.5, 800, PCIE_4),
    "RX-7900-XTX": Card(23.9, 123, 61.4, 960, PCIE_4),
    "RX-9070-XT": Card(15.9, 195, 48.7, 640, PCIE_5),
    "W7900": Card(44.9, 123, 61.3, 864, PCIE_4),
}


def card_in_driver_name(device_name: str) -> Card | None:
    """Find a card from a name such as `NVIDIA A100-PCIE-40GB`. The most specific match wins."""
    words = set(re.split(r"[\s/-]+", device_name.lower()))
    if words & {"laptop", "mig"}:  # These are much slower than the card that they are named after.
        return None
    matches = [name for name in CARDS if set(name.lower().split("-")) <= words]
    return CARDS[max(matches, key=len)] if matches else None


def name_in_table(typed: str) -> str | None:
    """The key of `CARDS` that a user means by `RTX 4090`, `rtx4090`, `4090` or `A100-80GB`."""
    for name, card in CARDS.items():
        sizes = [
            f"{gb}gb" for gb in range(round(card.memory_gib), round(card.memory_gib * 1.1) + 1)
        ]
        if any(_compact(typed) == _compact(name) + size for size in ("", *sizes)):
            return name
    return None


def similar_card(memory_gib: float) -> Card:
    """The card whose rates are assumed for an unknown GPU, or for one given only by its size."""
    return CARDS["A100" if memory_gib >= 60 else "RTX-4090"]


def _compact(name: str) -> str:
    return re.sub(r"^(rtx|rx)|[\s-]", "", name.lower())
