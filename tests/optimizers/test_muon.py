import torch

from titanlite.config.schema import Optimizer
from titanlite.models.shard import Shard
from titanlite.optimizers.muon import Muon


def test_muon_takes_torchs_steps_with_adamws_update_size():
    torch.manual_seed(0)
    start = {"wide": torch.randn(32, 96), "tall": torch.randn(64, 16)}
    ours = {name: Shard.whole(weight.clone()) for name, weight in start.items()}
    theirs = {name: torch.nn.Parameter(weight.clone()) for name, weight in start.items()}
    muon = Muon(Optimizer(weight_decay=0.1), ours)
    reference = torch.optim.Muon(
        theirs.values(), lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    for count in range(1, 4):
        for weight in theirs.values():
            weight.grad = torch.randn_like(weight)
        grads = {name: 7 * weight.grad for name, weight in theirs.items()}
        muon.step(ours, grads, 0.1, torch.tensor(7.0), torch.tensor(False), torch.tensor(count))
        reference.step()

    for name, weight in theirs.items():
        # torch orthogonalises in bfloat16, which is good to a few percent.
        assert (ours[name].local - weight).norm() < 0.03 * (weight - start[name]).norm()
