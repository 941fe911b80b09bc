import pytest

from tests.tiny import tiny_job, trained
from titanlite.errors import JobError, RunError
from titanlite.parallel.peers import Peers
from titanlite.run.setup import on_device
from titanlite.run.trainer import Trainer


def test_ranks_that_planned_differently_stop_before_the_folder_is_touched(folder, monkeypatch):
    smaller = {"training.local_batch_size": 1}
    third = lambda mine: mine | smaller if "training.seq_len" in mine else mine  # noqa: E731
    monkeypatch.setattr(Peers, "gather", lambda self, mine: [mine, mine, third(mine)])
    with pytest.raises(JobError, match=r"Ranks 0 and 2 .*\n  training.local_batch_size: 4 and 1\n"):
        trained(folder)
    assert not (folder / "run").exists()


def test_ranks_on_unequal_devices_all_plan_for_the_smallest(folder, monkeypatch):
    def gather(self, mine):
        return [mine, mine | {"memory_gib": 1.5} if "memory_gib" in mine else mine]

    monkeypatch.setattr(Peers, "gather", gather)
    with on_device(tiny_job(folder)) as (setup, _):
        assert setup.plan.work.hardware.memory_gib == 1.5


@pytest.mark.parametrize(
    "message", ["Cuda failure 2 'out of memory'", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_a_librarys_own_out_of_memory_error_ends_with_the_plans_advice(
    folder, monkeypatch, message
):
    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(Trainer, "train_step", fail)
    with pytest.raises(RunError, match=r"ran out of memory. The estimate is"):
        trained(folder)
