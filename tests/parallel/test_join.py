"""Real ranks that meet as they do under srun or mpiexec on one machine."""

import os
import subprocess
import sys

from tests.conftest import ROOT
from tests.launch.slurm_cluster import free_ports

# One process imports torch, and forks the ranks.
THREE_RANKS = """
import os, pickle, sys, time
from pathlib import Path
from titanlite.arguments import guarded
from titanlite.config.schema import Comm
from titanlite.errors import RunError
from titanlite.launch.ranks import Rank
from titanlite.parallel import join
from titanlite.parallel.peers import Peers
import torch.distributed as dist

def work(number, port):
    rank = Rank(number, number, 3, 3, f"tcp://127.0.0.1:{port}")
    with join.joined("gloo", rank, Comm(train_timeout_seconds=1)):
        peers = Peers(60)
        pickle.Pickler = dist.distributed_c10d._pickler = None
        values = peers.gather([{"a": (1, "é")}, RunError("full"), None][number])
        assert values[0] == {"a": [1, "é"]} and repr(values[1]) == "RunError('full')"
        lines = [line.split() for name in ("tcp", "tcp6") if os.path.exists(f"/proc/net/{name}")
                 for line in open(f"/proc/net/{name}")]
        listening = [line[1] for line in lines if line[3] == "0A"]
        assert [a for a in listening if a.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
        dist.distributed_c10d._set_pg_timeout(join.timedelta(seconds=1), peers.group)
        if number == 1:
            os.read(pipe[0], 1)
        else:
            peers.any(False)

pipe = os.pipe()
join.ROLL_CALL_SECONDS = 1
for number in range(3):
    if not os.fork():
        os.close(pipe[1])
        guarded(lambda: work(number, int(sys.argv[1])))
        os._exit(0)
os.wait(), os.wait()
"""


def test_ranks_send_no_pickles_listen_on_loopback_and_name_the_one_that_stalls():
    command = [sys.executable, "-c", THREE_RANKS, str(free_ports()[0])]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert "Waited 1 s for rank 1," in done.stderr
    assert "raise comm.train_timeout_seconds." in done.stderr
    assert "Traceback" not in done.stderr
