"""Which Trainium instance this is, and which of AWS's two software stacks can drive it.

It reads local files only: no torch, and no metadata service.
"""

import os
import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from titanlite.errors import JobError

ROOT = Path("/")
SDKS = {
    "xla": "torch-neuronx 2.9 and neuronx-distributed, from Neuron SDK 2.28",
    "neuron": "the native torch-neuronx (TorchNeuron), from Neuron SDK 2.33 or later",
}
# The stacks that run on each generation, with the preferred one first.
STACKS = {"trn1": ("xla",), "trn2": ("neuron", "xla"), "trn3": ("neuron", "xla")}
EIGHT_CORES = ("trn2", "trn3")  # These have eight cores on each chip. Trn1 has two.


@dataclass(frozen=True)
class Instance:
    name: str
    """As EC2 spells it: `trn1.32xlarge`."""
    ranks: int
    """The NeuronCores that this process may use."""
    device: str
    """What `job.device = "auto"` means here."""

    @property
    def share_of_rank(self) -> float:
        """A rank's memory and speed, relative to the default. It is half if cores are unpaired."""
        return cores_per_rank(self.name) / 2 if self.name.startswith(EIGHT_CORES) else 1.0


def find_trainium() -> Instance | None:
    """The Neuron chips of this machine, whether or not their SDK is installed."""
    chips = len(list(ROOT.glob("dev/neuron[0-9]*")))
    if not chips:
        return None
    product = ROOT / "sys/devices/virtual/dmi/id/product_name"
    name = product.read_text().strip() if product.exists() else "an unknown instance"
    per_chip = (8 if name.startswith(EIGHT_CORES) else 2) // cores_per_rank(name)
    stacks = STACKS.get(name[:4], ("xla",))
    device = next((stack for stack in stacks if _installed(stack)), stacks[0])
    return Instance(name, len(visible_cores()) or chips * per_chip, device)


def neuron_stack(device: str) -> str | None:
    """`xla` or `neuron` if `job.device = device` means this machine's Neuron chips."""
    instance = find_trainium()
    if instance is None or device in ("cpu", "cuda"):
        return None
    return instance.device if device == "auto" else device


def cores_per_rank(instance_name: str) -> int:
    """From Trn2 on, physical cores work in pairs unless the user says otherwise."""
    paired = instance_name.startswith(EIGHT_CORES)
    return 2 if paired and os.environ.get("NEURON_LOGICAL_NC_CONFIG") != "1" else 1


def visible_cores() -> range:
    """The cores in `NEURON_RT_VISIBLE_CORES`, or none if it is not set.

    Neuron's runtime takes only consecutive cores in rising order: `0-3` or `0,1,2,3`, not `0-3,8`.
    """
    text = os.environ.get("NEURON_RT_VISIBLE_CORES", "")
    cores = range(0)
    for part in text.split(",") if text else []:
        ends = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span or (cores and span.start != cores.stop):
            raise JobError(
                f"NEURON_RT_VISIBLE_CORES is {text!r}. Name consecutive cores, such as 0-7 or 0,1."
            )
        cores = range((cores or span).start, span.stop)
    return cores


def require_sdk(device: str, instance: Instance | None) -> None:
    """Stop, saying what to install, unless `job.device = device` can run here."""
    if instance is None:
        if device == "xla" and os.environ.get("PJRT_DEVICE") == "CPU" and find_spec("torch_xla"):
            return
        raise JobError(
            f'job.device is "{device}", but this machine has no Neuron chip (/dev/neuron0). On a '
            "Trainium instance, install the driver (aws-neuronx-dkms) or pass the chips to the "
            "container. Elsewhere, use --job.device auto."
        )
    if instance.name[:4] not in STACKS:
        raise JobError(
            f"The Neuron chips of {instance.name} are not Trn1, Trn2 or Trn3. "
            "To train on its CPU, use --job.device cpu."
        )
    if device not in STACKS[instance.name[:4]]:
        raise JobError(
            f'job.device is "{device}", which does not run on {instance.name}. '
            f"Use --job.device {instance.device}, with {SDKS[instance.device]}."
        )
    if not _installed(device):
        other = f" Or use --job.device {instance.device}." * _installed(instance.device)
        raise JobError(
            f'On {instance.name}, job.device = "{device}" needs {SDKS[device]}. Activate its '
            "environment, or install it from AWS's own index: the packages of the same names on "
            f"PyPI are placeholders. See docs/trainium.md.{other}"
        )


def _installed(device: str) -> bool:
    # Both stacks call their package torch_neuronx. Only the native one plugs into torch.
    if device == "neuron":
        return bool(entry_points(group="torch.backends", name="torch_neuronx"))
    return all(map(find_spec, ("torch_xla", "libneuronxla", "neuronx_distributed")))
