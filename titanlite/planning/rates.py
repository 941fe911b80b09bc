"""How fast a device computes and communicates: measured if possible, else from its data sheet."""

from dataclasses import replace
from typing import NamedTuple

from titanlite.backends.cards import similar_card
from titanlite.backends.hardware import Hardware
from titanlite.backends.measured import load_rates

# Assumed, not measured: the share of a data sheet's rate that a training step gets.
MATMUL_EFFICIENCY = 0.7
MEMORY_EFFICIENCY = 0.8
FAST_LINK_EFFICIENCY = 0.8
PCIE_EFFICIENCY = 0.25  # Most PCIe cards share a switch, or send through the host's memory.
NETWORK_SHARE = 0.25  # The bandwidth between machines, as a share of that within one.


class Rates(NamedTuple):
    """What one rank sustains."""

    matmul: float
    """FLOP/s in the job's compute type."""
    memory: float
    """Bytes a second, read or written."""
    link: float
    """Bytes a second sent in a collective, within one machine."""
    network: float
    """The same between machines."""
    block_launch: float
    """The seconds that the host takes to queue one block's forward and backward passes."""


# All assumed. A CPU's are for one rank, and Trainium's matmul rate comes from the data sheet.
CPU = Rates(matmul=1e11, memory=2e10, link=2e9, network=5e8, block_launch=4e-3)
GPU_BLOCK_LAUNCH = 4.3e-4
TRAINIUM_FLOPS_PER_BYTE = {"memory": 200, "link": 1_000, "network": 4_000}


def with_measured_rates(hardware: Hardware) -> Hardware:
    """Add what `titanlite check` has measured. `hardware` must describe this machine."""
    return replace(hardware, measured=load_rates(hardware.name))


def sustained_rates(hardware: Hardware, compute_type: str) -> Rates:
    rates, measured = _assumed_rates(hardware, compute_type), hardware.measured
    if matmul := measured.matmul_flops.get(compute_type):
        sharing = hardware.per_node if hardware.kind == "cpu" else 1  # Ranks share the cores.
        rates = rates._replace(matmul=matmul / sharing)
    return rates._replace(link=measured.link_bandwidth or rates.link)


def _assumed_rates(hardware: Hardware, compute_type: str) -> Rates:
    if hardware.kind == "cpu":
        return CPU
    if hardware.kind != "cuda":
        matmul = MATMUL_EFFICIENCY * (hardware.peak_flops or CPU.matmul)
        bandwidths = {name: matmul / flops for name, flops in TRAINIUM_FLOPS_PER_BYTE.items()}
        return Rates(matmul=matmul, block_launch=GPU_BLOCK_LAUNCH, **bandwidths)
    card = hardware.card or similar_card(hardware.memory_gib)
    teraflops = (compute_type == "bfloat16" and card.bfloat16_teraflops) or card.float32_teraflops
    link_efficiency = PCIE_EFFICIENCY if card.link.is_pcie else FAST_LINK_EFFICIENCY
    link = link_efficiency * card.link.gigabytes_per_second * 1e9
    return Rates(
        matmul=MATMUL_EFFICIENCY * teraflops * 1e12,
        memory=MEMORY_EFFICIENCY * card.memory_gigabytes_per_second * 1e9,
        link=link,
        network=NETWORK_SHARE * link,
        block_launch=GPU_BLOCK_LAUNCH,
    )
