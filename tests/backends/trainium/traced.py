"""Runs one rank of `tests.parallel.ranks` as neuron_parallel_compile would, in place of training.

XLA's own collectives stay in the graphs, which are lowered whole and never run; every number that
is read back is NaN. Each rank lists its graphs in `graphs-RANK`, in its meeting folder.
"""

import gc
import json
import os
import runpy
import sys
from contextlib import closing
from pathlib import Path

import torch
import torch_xla
from torch_xla import _XLAC

import titanlite.train
from tests.backends.trainium.over_gloo import RANK, be_a_rank
from titanlite.commands.precompile import _take_steps
from titanlite.launch.ranks import MEETING_FOLDER
from titanlite.run.setup import on_device
from titanlite.run.trainer import Trainer

graphs = []


def on_xla(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_xla


def is_pending(tensor):
    return _XLAC._check_tensor_need_materialization([tensor])[0]


def lower(*_args, sync=torch_xla.sync, **_kwargs):
    live = {_XLAC._xla_get_tensor_id(t): t for t in gc.get_objects() if on_xla(t)}
    if outputs := [live[number] for number in sorted(live) if is_pending(live[number])]:
        assert _XLAC._get_xla_tensors_hlo(outputs)
        graphs.append(_XLAC._get_graph_hash(outputs).hex())
    _XLAC._clear_pending_irs(str(torch_xla.device()))
    sync()


def giving_garbage(read):
    def garbage(tensor):
        if on_xla(tensor):
            assert not is_pending(tensor), "Reading this would compile a graph of its own."
            value = torch.nan if tensor.is_floating_point() else 0
            tensor = torch.full(tensor.shape, value, dtype=tensor.dtype)
        return read(tensor)

    return garbage


def take_steps(job):
    with on_device(job.updated(checkpoint={"enable": False})) as (setup, device):
        trainer = Trainer(setup.inputs, device)
        trainer.load(None)
        share = job.training.global_batch_size, trainer.mesh.data_rank, trainer.mesh.data_ranks
        with closing(setup.corpus.batches(*share, None)) as batches:
            for step, lr in enumerate([1e-3, 0.0, 1.0, 2e-3, 1e-4, 1e-4], 1):
                trainer.train_step(next(batches), step, lr)()
                trainer.engine.state()


def list_graphs(job):
    meeting, found = Path(os.environ[MEETING_FOLDER]), {}
    for name, work in (("precompiling", _take_steps), ("training", take_steps)):
        (meeting / name).mkdir(exist_ok=True)
        os.environ[MEETING_FOLDER] = str(meeting / name)
        gc.freeze()  # So that `lower` has few objects to look through.
        work(job)
        found[name] = graphs.copy()
        graphs.clear()
    (meeting / f"graphs-{RANK}").write_text(json.dumps(found))
    return 0


if __name__ == "__main__":
    be_a_rank()
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"
    torch_xla.sync, titanlite.train.train = lower, list_graphs
    for name in ("cpu", "item", "tolist"):
        setattr(torch.Tensor, name, giving_garbage(getattr(torch.Tensor, name)))
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
