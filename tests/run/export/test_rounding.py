"""Updates far below bfloat16's resolution reach the export, whichever type trained them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.run.export.tiny import SHAPE, command, run, save_base, write_job
from titanlite.models.dither import dither
from titanlite.models.shard import Shard
from titanlite.run.export.rounding import rounded


def flat(folder):
    weights = load_file(f"{folder}/model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).double()


def kept_share(update, exported_update):
    """To first order, this is also the share of the gain in loss that is kept."""
    return float((exported_update * update).sum() / update.square().sum())


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"lr": 2e-5}},
        {"optimizer": {"lr": 2e-5}, "training": {"mixed_precision_param": "bfloat16"}},
        {"optimizer": {"lr": 2e-4}, "lora": {"rank": 4}},
    ],
    ids=["float32", "bfloat16", "lora"],
)
def test_a_bfloat16_export_keeps_a_short_runs_update(settings):
    save_base(dtype=torch.bfloat16, **SHAPE | {"hidden_size": 128, "intermediate_size": 256})
    write_job(**settings)
    run("--training.mixed_precision_param=float32", "--job.dump_folder=exact")
    command("export", "--merge", "--job.dump_folder=exact", "--checkpoint.export_dtype=float32")
    run()
    command("export", "--merge")
    base, exact = flat("base"), flat("exact/export")
    assert kept_share(exact - base, exact.bfloat16() - base) < 0.5
    assert kept_share(exact - base, flat("run/export") - base) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_repeatable_and_stochastic_only_for_small_updates(dtype):
    torch.manual_seed(0)
    base, noise = torch.randn(300, 300).to(dtype).float(), torch.randn(300, 300)
    resolution = torch.finfo(dtype).eps * base.abs()
    small, large = base + noise * resolution / 20, base + noise * resolution * 20
    result = rounded("w", small, dtype, torch.float32)
    assert kept_share(small - base, result - base) == pytest.approx(1, abs=0.1)
    assert ((result - small).abs() <= resolution + torch.finfo(dtype).tiny).all()
    assert torch.equal(result, rounded("w", small, dtype, torch.float32))
    assert torch.equal(rounded("w", small, dtype, trained_in=dtype), small.to(dtype))
    for nearest in (base, large):
        assert torch.equal(rounded("w", nearest, dtype, torch.float32), nearest.to(dtype))


def test_dithered_masters_round_to_the_base_and_do_not_depend_on_the_layout():
    torch.manual_seed(0)
    base = torch.randn(400, 300).bfloat16().float()
    base[0, :4] = torch.tensor([0.0, -0.0, 1.0, -2.0])
    whole, part = base.clone(), Shard(base[7:20, 100:].clone(), (400, 300), (7, 100))
    dither(0, "w", Shard.whole(whole))
    dither(0, "w", part)
    assert torch.equal(whole.bfloat16().float(), base) and (whole != base).float().mean() > 0.99
    assert torch.equal(part.local, whole[part.box])
