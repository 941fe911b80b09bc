import pytest
import torch

from titanlite.backends import choose as devices
from titanlite.errors import JobError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")


def test_auto_does_not_fall_back_to_the_cpu_beside_a_gpu_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(devices, "_installed_gpu_maker", lambda: True)
    with pytest.raises(JobError, match=r'no GPU that it can use.*job.device = "cpu"'):
        devices.device_kind("auto")
    assert devices.device_kind("cpu") == "cpu"


def test_asking_for_a_gpu_where_there_is_none_says_why():
    with pytest.raises(JobError, match="finds no GPU"):
        devices.device_kind("cuda")
