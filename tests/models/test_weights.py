"""Pretrained and random base weights."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import reference_model, tiny_job
from titanlite.errors import JobError
from titanlite.models import initial
from titanlite.models.pretrained import base_weights
from titanlite.models.shard import Shard
from titanlite.models.source import base_fingerprint
from titanlite.models.weight import Init
from titanlite.run.loading import load_for_inference
from titanlite.run.open_inputs import open_inputs

NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


def edited(folder, edit, family="llama3"):
    reference_model(family, folder / "model")
    file = folder / "model" / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    edit(weights)
    save_file(weights, file)
    return open_inputs(tiny_job(folder))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop(NORM), f"{NORM} is missing"),
        (lambda w: w.update(extra=torch.ones(1)), "extra is unexpected"),
        (lambda w: w.update({NORM: torch.ones(3)}), r"is \[3\], not \[32\]"),
        (lambda w: w.update({NORM: w[NORM].to(torch.int8)}), "quantized"),
        (lambda w: w.update({HEAD: w[EMBEDDING] + 1}), "tie_word_embeddings = false"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_an_error(tmp_path, edit, message):
    with pytest.raises(JobError, match=message):
        base_weights(edited(tmp_path, edit).source, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.update({HEAD: w[EMBEDDING].clone()}),
        lambda w: w.update({HEAD: w.pop(EMBEDDING)}),
        lambda w: w.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
    ],
)
def test_tied_weights_load_under_either_name_or_both_and_old_buffers_are_passed_over(
    tmp_path, edit
):
    ours = load_for_inference(edited(tmp_path, edit), None)
    torch.testing.assert_close(
        ours.state_dict(), dict(reference_model("llama3").named_parameters())
    )


def test_sharded_files_load_and_a_lost_or_damaged_one_is_named(tmp_path):
    theirs = reference_model("mistral")
    theirs.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    inputs = open_inputs(tiny_job(tmp_path))
    torch.testing.assert_close(load_for_inference(inputs, None).state_dict(), theirs.state_dict())

    last = inputs.source.weight_files()[-1]
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(JobError, match=f"{last.name} is damaged"):
        base_weights(inputs.source, 0)
    last.unlink()
    with pytest.raises(JobError, match=f"has no {last.name}"):
        base_weights(inputs.source, 0)


def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    one, same = (base_fingerprint(edited(tmp_path / name, lambda w: None).source) for name in "ab")
    changed = base_fingerprint(edited(tmp_path / "a", lambda w: w[NORM][3:4].zero_()).source)
    assert one == same != changed


def test_a_tokenizer_larger_than_the_embedding_table_is_an_error(tmp_path):
    reference_model("qwen3", tmp_path / "model")
    with pytest.raises(JobError, match=r"258 tokens, but the model has 101"):
        open_inputs(tiny_job(tmp_path, model={"hf_assets_path": "bytes"}))


def test_the_default_sequence_is_no_longer_than_the_models_context(tmp_path):
    reference_model("qwen3", tmp_path / "model")
    for asked, expected in [(None, 64), (128, 128)]:
        job = open_inputs(tiny_job(tmp_path, training={"seq_len": asked})).job
        assert job.training.seq_len == expected


def test_an_initial_checkpoint_is_checked_before_the_data_is_read(tmp_path):
    reference_model("qwen3", tmp_path / "model")
    with pytest.raises(JobError, match=r"checkpoint\.initial_load_path: .* holds no checkpoint"):
        open_inputs(tiny_job(tmp_path, checkpoint={"initial_load_path": str(tmp_path)}))


def test_a_lora_target_that_matches_no_module_is_an_error(tmp_path):
    reference_model("qwen3", tmp_path / "model")
    with pytest.raises(JobError, match=r"layers\.7\.mlp\.up_proj"):
        open_inputs(tiny_job(tmp_path, lora={"rank": 2, "targets": ["layers.7.mlp.up_proj"]}))


def test_any_box_of_a_random_weight_is_that_part_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(initial, "BLOCK_VALUES", 100)
    model = edited(tmp_path, lambda w: None).architecture
    whole, other = torch.empty(50, 30), torch.empty(50, 30)
    initial.draw(Init("normal", model.initializer_range), 3, "a.weight", Shard.whole(whole))
    initial.draw(Init("normal", model.initializer_range), 3, "b.weight", Shard.whole(other))
    assert len(torch.cat([whole, other]).unique(dim=0)) == 100
    assert whole.std() == pytest.approx(0.02, rel=0.1)

    draw = random.Random(0)
    for _ in range(50):
        (top, bottom), (left, right) = (sorted(draw.choices(range(n + 1), k=2)) for n in (50, 30))
        shard = Shard(torch.empty(bottom - top, right - left), (50, 30), (top, left))
        initial.draw(Init("normal", model.initializer_range), 3, "a.weight", shard)
        assert torch.equal(shard.local, whole[shard.box])
