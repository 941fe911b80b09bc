"""The variables that Neuron's compiler and runtime read. What the user has set always wins."""

import os
import socket

from titanlite.backends.trainium.detect import find_trainium, neuron_stack
from titanlite.cache import cache_root
from titanlite.config.schema import Job
from titanlite.launch.ranks import started_as_rank


def neuron_environment(job: Job, nodes: int) -> dict[str, str]:
    """The variables to add before a rank starts; none for a job that does not use Trainium."""
    if (stack := neuron_stack(job.job.device)) is None:
        return {}
    # Neuron's own caches are under /tmp and /var/tmp, which a new instance or node starts without.
    cache = cache_root() / "neuron"
    if nodes > 1:  # The cache's file locks are not reliable on NFS, EFS or FSx.
        cache /= socket.gethostname()
    wanted = {"MALLOC_ARENA_MAX": "64"}
    if stack == "xla":
        # Without the retry, one interrupted compilation would make every later run fail.
        flags = "--model-type transformer --retry_failed_compilation"
        if (instance := find_trainium()) and instance.name.startswith("trn1"):
            flags += " --enable-saturate-infinity"  # Trn1's transposes turn infinity into NaN.
        wanted |= {
            "NEURON_CC_FLAGS": flags,
            "NEURON_COMPILE_CACHE_URL": str(cache / "xla"),
            "NEURON_FUSE_SOFTMAX": "1",
            "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS": "3",
        }
        if started_as_rank():  # Only with this does torch-xla read RANK, and take just one core.
            wanted["TORCHELASTIC_RUN_ID"] = "titanlite"
    else:
        wanted |= {
            "TORCH_NEURONX_NEFF_CACHE_DIR": str(cache / "neff"),
            "TORCH_NEURONX_HLO_CACHE_DIR": str(cache / "hlo"),
        }
    if nodes > 1:
        wanted |= {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1"}
    return {name: value for name, value in wanted.items() if name not in os.environ}
