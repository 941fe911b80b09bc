import pytest

from titanlite.backends.cards import CARDS
from titanlite.backends.hardware import named_hardware, peak_flops
from titanlite.errors import JobError


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["8xH100"], ("cuda", 8, 8, 79)),
        (["64xa100-80GB"], ("cuda", 64, 8, 79)),
        (["8xH200", 2], ("cuda", 8, 4, 139)),
        (["MI300X"], ("cuda", 1, 1, 191)),
        (["2xRTX 4090"], ("cuda", 2, 2, 23.6)),
        (["4090"], ("cuda", 1, 1, 23.6)),
        (["4xrtx4060ti-16gb"], ("cuda", 4, 4, 15.6)),
        (["1xT4"], ("cuda", 1, 1, 14.5)),
        (["1x24GiB"], ("cuda", 1, 1, 24)),
        (["trn1.2xlarge"], ("xla", 2, 2, 16)),
        (["trn1.32xlarge", 4], ("xla", 128, 32, 16)),
        (["2xtrn2.48xlarge"], ("neuron", 128, 64, 24)),
        (["trn2.48xlarge", None, "xla"], ("xla", 64, 64, 24)),
    ],
)
def test_devices_are_known_by_name(arguments, expected):
    found = named_hardware(*arguments)
    assert (found.kind, found.count, found.per_node, found.memory_gib) == expected


@pytest.mark.parametrize("arguments", [["8xV1000"], ["0xH100"], ["8xH100", 3], ["2xtrn3", 3]])
def test_devices_that_cannot_be_are_refused(arguments):
    with pytest.raises(JobError, match="--devices"):
        named_hardware(*arguments)


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("AMD Instinct MI300X", 1307e12),
        ("trn1n.32xlarge", 95e12),
        ("Tesla T4", 8.1e12),
        ("Tesla V100-PCIE-32GB", 14e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA GeForce RTX 4090", 165.2e12),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 88.2e12),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9e12),
        ("AMD Instinct MI250X/MI250", 191.5e12),
        ("Radeon RX 7900 XTX", 123e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peak_flops_from_a_drivers_name(name, flops):
    assert peak_flops(name) == (flops and pytest.approx(flops))


def test_every_card_is_found_by_its_own_name():
    assert {name: named_hardware(f"2x{name}").card for name in CARDS} == CARDS
