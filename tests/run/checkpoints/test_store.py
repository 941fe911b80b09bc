import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from titanlite import files
from titanlite.config.schema import Checkpoint
from titanlite.errors import JobError, RunError
from titanlite.models.shard import Shard
from titanlite.run.checkpoints import catalog, tensors
from titanlite.run.checkpoints.catalog import Saved, find
from titanlite.run.checkpoints.store import Checkpoints, load


def weights(step, rows=40):
    return torch.arange(rows * 25.0).view(rows, 25) + step


def save(folder, *steps, losses=None, rows=40, **settings):
    store = Checkpoints(folder, Checkpoint(**settings), None)
    for step, loss in zip(steps, losses or [None] * len(steps), strict=True):
        store.save(step, {"model.w": Shard.whole(weights(step, rows))}, {"tokens": step}, loss)
    store.wait()
    return store


def everything_in(saved):
    state = {key: torch.empty(shape) for key, shape in tensors.Reader(saved).shapes.items()}
    load(saved, {key: Shard.whole(tensor) for key, tensor in state.items()})
    return state


def read(saved):
    return everything_in(saved)["model.w"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def on_ranks(size, function):
    """Each rank is a thread with a gloo group of its own, on loopback. Returns their errors."""
    rendezvous, errors = dist.HashStore(), [None] * size

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group = dist.ProcessGroup(rendezvous, rank, size)
        gloo = dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        backend = dist.ProcessGroupGloo(rendezvous, rank, size, options)
        group._register_backend(torch.device("cpu"), gloo, backend)
        try:
            function(rank, group)
        except Exception as error:
            errors[rank] = error

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return errors


@pytest.fixture
def world(tmp_path_factory, monkeypatch):
    """torch's collectives want a default group, whichever group they are given."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def cut(tensor, rows, columns, rng):
    """Boxes on a random grid. Some are empty."""
    edges = [
        [0, *sorted(rng.randint(0, size) for _ in range(parts - 1)), size]
        for size, parts in zip(tensor.shape, (rows, columns), strict=True)
    ]
    return [
        Shard(tensor[top:bottom, left:right].clone(), tuple(tensor.shape), (top, left))
        for top, bottom in zip(edges[0], edges[0][1:], strict=False)
        for left, right in zip(edges[1], edges[1][1:], strict=False)
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("seed", range(4))
def test_any_layout_loads_what_any_layout_saved(tmp_path, world, monkeypatch, seed):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 100)
    rng = random.Random(seed)
    whole = {f"model.{n}": torch.randn(rng.randint(1, 12), rng.randint(1, 12)) for n in range(12)}
    grids = [(4, 1), (1, 4), (2, 2), (2, 1), (1, 1)]  # The last two have copies.
    boxes = {key: cut(tensor, *rng.choice(grids), rng) for key, tensor in whole.items()}

    def rank_saves(rank, group):
        store = Checkpoints(tmp_path, Checkpoint(), group)
        store.save(1, {key: held[rank % len(held)] for key, held in boxes.items()}, {}, None)
        store.wait()
        assert find(tmp_path).step == 1

    assert on_ranks(4, rank_saves) == [None] * 4
    for key, tensor in whole.items():
        for shard in cut(torch.zeros_like(tensor), 3, 2, rng):
            load(find(tmp_path), {key: shard})
            assert torch.equal(shard.local, tensor[shard.box])
    by_torch = {key: torch.zeros_like(tensor) for key, tensor in whole.items()}
    dcp.load(by_torch, checkpoint_id=tmp_path / "step-1", no_dist=True)
    torch.testing.assert_close(by_torch, whole, rtol=0, atol=0)


def test_copies_are_written_once_and_shared_out(tmp_path, world):
    state = {f"model.{n}": Shard.whole(torch.zeros(10_000)) for n in range(4)}

    def rank_saves(rank, group):
        Checkpoints(tmp_path, Checkpoint(async_mode="disabled"), group).save(1, state, {}, None)

    assert on_ranks(2, rank_saves) == [None] * 2
    sizes = [path.stat().st_size for path in tmp_path.glob("step-1/*.distcp")]
    assert [size // 40_000 for size in sizes] == [2, 2]


def test_every_rank_hears_of_one_ranks_failure(tmp_path, world):
    (files.draft_of(tmp_path / "step-1") / "__1_0.distcp").mkdir(parents=True)

    def rank_saves(rank, group):
        store = Checkpoints(tmp_path, Checkpoint(), group)
        store.save(1, {"model.w": Shard(torch.ones(2), (4,), (2 * rank,))}, {}, None)
        store.wait()

    for error in on_ranks(2, rank_saves):
        assert isinstance(error, RunError) and "__1_0.distcp" in str(error)
    assert find(tmp_path) is None


def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path, world):
    def rank_saves(rank, group):
        store = Checkpoints(tmp_path / str(rank), Checkpoint(async_mode="disabled"), group)
        store.save(1, {"model.w": Shard(torch.ones(2), (4,), (2 * rank,))}, {}, None)

    assert all("must share the folder" in str(error) for error in on_ranks(2, rank_saves))


def test_shards_that_leave_a_gap_are_not_saved(tmp_path):
    store = Checkpoints(tmp_path, Checkpoint(async_mode="disabled"), None)
    with pytest.raises(RunError, match=r"do not make up model\.w"):
        store.save(1, {"model.w": Shard(torch.ones(2), (4,), (0,))}, {}, None)


def test_a_rank_reads_only_the_chunks_that_hold_its_part(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 1000)
    save(tmp_path, 1)
    sizes, real = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: sizes.append(1) or real(*a, **k))
    shard = Shard(torch.zeros(10, 25), (40, 25), (20, 0))
    load(find(tmp_path), {"model.w": shard})
    assert torch.equal(shard.local, weights(1)[20:30]) and len(sizes) == 1


def test_a_background_save_holds_the_state_as_it_was(tmp_path, monkeypatch):
    go, real = threading.Event(), tensors.write_shards
    monkeypatch.setattr(tensors, "write_shards", lambda *a: go.wait(30) and real(*a))
    live, progress = weights(1), {"position": [1]}
    store = Checkpoints(tmp_path, Checkpoint(), None)
    store.save(1, {"model.w": Shard.whole(live)}, progress, None)
    live += 1
    progress["position"].append(2)
    store.check()
    assert find(tmp_path) is None
    go.set()
    store.wait()
    assert torch.equal(read(find(tmp_path)), weights(1))
    assert find(tmp_path).progress == {"position": [1]}


def test_the_last_save_is_whole_on_return_and_takes_no_host_memory(tmp_path):
    store = Checkpoints(tmp_path, Checkpoint(), None)
    store.save(1, {"model.w": Shard.whole(weights(1))}, {}, last=True)
    assert torch.equal(read(find(tmp_path)), weights(1)) and not store._buffers


@pytest.mark.parametrize(
    ("keep", "kept"), [(2, ["step-10", "step-100"]), (0, ["step-10", "step-100", "step-9"])]
)
def test_the_latest_are_kept(tmp_path, keep, kept):
    save(tmp_path, 9, 10, 100, keep_latest_k=keep)
    assert names(tmp_path) == kept
    assert find(tmp_path).step == 100


def test_the_best_is_kept_across_a_resume(tmp_path):
    save(tmp_path, 1, 2, 3, losses=[3.0, 1.0, float("nan")], keep_latest_k=1, keep_best=True)
    store = save(tmp_path, 4, 5, losses=[2.0, None], keep_latest_k=1, keep_best=True)
    assert names(tmp_path) == ["step-2", "step-5"]
    assert find(tmp_path, "best").step == 2
    assert store.is_best(0.5) and not store.is_best(1.5) and not store.is_best(None)


def test_a_step_that_is_not_there_lists_those_that_are(tmp_path):
    save(tmp_path, 1, 2)
    with pytest.raises(JobError, match=r"no checkpoint of step 7\. Its steps are: 1, 2"):
        find(tmp_path, 7)
    with pytest.raises(JobError, match="keep_best"):
        find(tmp_path, "best")


@contextmanager
def files_limited_to(size):
    """Writes past the limit fail in the kernel, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 300, 50_000, 101_000])
def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(tmp_path, room):
    store = save(tmp_path, 1, rows=1000, keep_latest_k=1)
    with files_limited_to(room), pytest.raises(RunError, match=r"step-2: .*File too large"):
        store.save(2, {"model.w": Shard.whole(weights(2, 1000))}, {}, None)
        store._thread.shutdown()
        store.check()
    assert names(tmp_path) == ["step-1"]
    assert torch.equal(read(find(tmp_path)), weights(1, 1000))


KILLED_AT_EVERY_CALL = """
import os, signal, sys
from itertools import count
from pathlib import Path
from tests.run.checkpoints.test_store import save

for moment in count():
    folder = Path(sys.argv[1], str(moment))
    save(folder, 1, async_mode="disabled")
    if not os.fork():
        calls = count()
        def hook(event, _):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                if next(calls) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        save(folder, 2, keep_latest_k=1)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def test_a_kill_at_any_moment_of_a_save_leaves_only_whole_checkpoints(tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-c", KILLED_AT_EVERY_CALL, tmp_path], check=True, env=environment
    )
    seen = set()
    for folder in tmp_path.iterdir():
        steps = tuple(catalog.steps_in(folder))
        seen.add(steps)
        for step in steps:
            assert torch.equal(read(find(folder, step)), weights(step))
        save(folder, max(steps) + 1)
        files.clear_leftovers(folder)
        assert all(name.startswith("step-") for name in names(folder))
        assert torch.equal(read(find(folder)), weights(max(steps) + 1))
    assert seen == {(1,), (1, 2), (2,)}


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 20), flip])
def test_damage_is_reported_by_name_with_the_way_on(tmp_path, name, harm):
    save(tmp_path, 1, 2)
    harm(tmp_path / "step-2" / name)
    with pytest.raises(JobError, match=rf"step-2 is damaged: .*{name}.* to use step-1"):
        read(find(tmp_path))
    assert torch.equal(read(find(tmp_path, 1)), weights(1))


def test_no_flipped_bit_changes_the_weights_unnoticed(tmp_path):
    save(tmp_path, 1, rows=2)
    file = tmp_path / "step-1" / "__0_0.distcp"
    content, saved, rng = file.read_bytes(), find(tmp_path), random.Random(0)
    for at in range(len(content)):
        changed = bytes([content[at] ^ 1 << rng.randrange(8)])
        file.write_bytes(content[:at] + changed + content[at + 1 :])
        with suppress(JobError):
            assert torch.equal(read(saved), weights(1, 2)), at


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "step-1" / catalog.MANIFEST).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(JobError, match=r"format version 99.*Upgrade"):
        find(tmp_path)


def test_an_index_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tmp_path, 1)
    saved, content = find(tmp_path), pickle.dumps(MakesAFolder())
    (saved.path / catalog.INDEX).write_bytes(content)
    replace(saved, index_crc32=zlib.crc32(content), file_sizes={}).write_manifest(saved.path)
    with pytest.raises(JobError, match=r"asks to run posix\.mkdir"):
        read(Saved.at(saved.path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "message"), [("model.w", r"has the shape \[40, 25\]"), ("model.x", "is absent")]
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, key, message):
    save(tmp_path, 1)
    with pytest.raises(JobError, match=f"{key}.*{message}"):
        load(find(tmp_path), {key: Shard.whole(torch.zeros(3, 25))})


def test_a_file_from_another_save_is_noticed(tmp_path):
    save(tmp_path, 1, 2)
    shutil.copy(tmp_path / "step-1" / "__0_0.distcp", tmp_path / "step-2")
    with pytest.raises(JobError, match=r"step-2 is damaged: .*__0_0\.distcp.*another save"):
        read(find(tmp_path))


def test_a_renamed_checkpoint_is_neither_trusted_nor_deleted(tmp_path):
    save(tmp_path, 5, 6)
    (tmp_path / "step-5").rename(tmp_path / "step-99")
    with pytest.raises(JobError, match="step-99 holds step 5"):
        find(tmp_path)
    (tmp_path / "step-99").rename(tmp_path / "step-1")
    save(tmp_path, 7, 8)
    assert names(tmp_path) == ["step-1", "step-7", "step-8"]
