"""Several steps of each objective, against its formula on Transformers with each example alone."""

import copy
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.objectives.rows import sections
from tests.tiny import tiny_job, trained
from titanlite.run.setup import on_device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BETA = 0.1


class Example(NamedTuple):
    input_ids: torch.Tensor
    labels: torch.Tensor
    value: float


def examples_of_each_step(job):
    with on_device(job) as (setup, _):
        batches = setup.corpus.read_batches(job.training.global_batch_size, 0, 1, None)
    for batch in itertools.islice(batches, job.training.steps):
        places = [
            (sequence, examples == number)
            for sequence, examples in enumerate(batch.examples)
            for number in np.unique(examples[examples >= 0])
        ]
        yield [
            Example(
                *(torch.tensor(a[at]) for a in (batch.input_ids, batch.labels)), batch.values[at][0]
            )
            for at in places
        ]


def log_probs(model, examples):
    """`[rows, 2]`: each answer's summed log-probability, and its length."""
    sums = [
        -F.cross_entropy(model(each.input_ids[None]).logits[0], each.labels, reduction="sum")
        for each in examples
    ]
    lengths = [(each.labels >= 0).sum() for each in examples]
    return torch.stack(sums).view(-1, 2), torch.stack(lengths).view(-1, 2)


def ratios(model, start, examples):
    return log_probs(model, examples)[0] - log_probs(start, examples)[0].detach()


def gap(pairs):
    return pairs[:, 0] - pairs[:, 1]


def dpo(model, start, examples):
    rewards = BETA * ratios(model, start, examples)
    with torch.no_grad():
        logits = torch.cat([model(e.input_ids[None]).logits[0, e.labels >= 0] for e in examples])
    return {
        "loss": -F.logsigmoid(gap(rewards)).mean(),
        "rewards/chosen": rewards[:, 0].mean(),
        "rewards/margins": gap(rewards).mean(),
        "rewards/accuracies": (gap(rewards) > 0).float().mean(),
        "logps/rejected": log_probs(model, examples)[0][:, 1].mean(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
    }


def mixed(model, start, examples):
    (sums, lengths), r = log_probs(model, examples), ratios(model, start, examples)
    ipo = (gap(r / lengths) - 1 / (2 * BETA)).square().mean()
    sft = -sums[:, 0].sum() / lengths[:, 0].sum()
    hinge = (1 - BETA * gap(r)).relu().mean()
    return {"loss": -F.logsigmoid(BETA * gap(r)).mean() + 0.1 * ipo + 0.5 * sft + 2 * hinge}


def simpo(model, start, examples):
    means = torch.div(*log_probs(model, examples))
    return {"loss": -F.logsigmoid(BETA * gap(means) - 0.5).mean()}


def orpo(model, start, examples):
    means = torch.div(*log_probs(model, examples))
    nll, ratio = -means[:, 0].mean(), F.logsigmoid(gap(means - (1 - means.exp()).log())).mean()
    return {"loss": nll - BETA * ratio, "nll_loss": nll, "log_odds_ratio": ratio}


def kto(model, start, examples):
    own, mismatched = ratios(model, start, examples).unbind(1)
    z = mismatched.mean().detach().clamp(min=0)
    good = torch.tensor([bool(each.value) for each in examples[::2]])
    losses = [1 - (BETA * (own[good] - z)).sigmoid(), 2 * (1 - (BETA * (z - own[~good])).sigmoid())]
    return {"loss": torch.cat(losses).mean(), "kl": z, "rewards/chosen": BETA * own[good].mean()}


def scores(model, examples):
    return torch.cat([model(each.input_ids[None]).logits for each in examples])


def classify(model, start, examples):
    logits, labels = scores(model, examples), torch.stack([e.labels[-1] for e in examples])
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}


def reward(model, start, examples):
    rewards = scores(model, examples).view(-1, 2)
    margins = torch.tensor([each.value for each in examples[::2]])
    assert margins.any()
    loss = -F.logsigmoid(gap(rewards) - margins).mean() + 0.01 * rewards.sum(1).square().mean()
    return {"loss": loss, "margin": gap(rewards).mean()}


MIXED = {"loss_type": ["sigmoid", "ipo", "sft", "hinge"], "loss_weights": [1.0, 0.1, 0.5, 2.0]}
CASES = {
    dpo: ("dpo", {}),
    mixed: ("dpo", MIXED),
    simpo: ("simpo", {}),
    orpo: ("orpo", {}),
    kto: ("kto", {"undesirable_weight": 2.0}),
    classify: ("classify", {}),
    reward: ("reward", {"center_rewards_coefficient": 0.01}),
}


def assert_follows(formula, model, job, lines):
    start = copy.deepcopy(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
    for line, examples in zip(lines, examples_of_each_step(job), strict=True):
        expected = formula(model, start, examples)
        expected["loss"].backward()
        expected["grad_norm"] = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
        expected = {name: value.item() for name, value in expected.items()}
        assert {name: line[name] for name in expected} == pytest.approx(expected, 2e-4, 2e-5)


@pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)
def test_an_objective_takes_the_steps_of_its_formula(folder, formula):
    name, settings = CASES[formula]
    training = {"steps": 5, "local_batch_size": 1}  # The last step is in the second epoch.
    job = sections(folder, name, objective=settings, training=training)
    if name in ("classify", "reward"):  # A run that does not learn exports the new head's start.
        trained(folder, "start", **job | {"optimizer": {"lr": 0.0}})
        # Transformers would give the embedding of the pad token no gradient.
        start = folder / "start" / "export"
        model = AutoModelForSequenceClassification.from_pretrained(start, pad_token_id=None)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder / "bytes")

    lines = trained(folder, **job)

    assert_follows(formula, model, tiny_job(folder, **job), lines)
    assert name != "kto" or any(line["kl"] > 0 for line in lines)


def test_the_reference_includes_the_adapter_that_the_run_starts_from(folder):
    trained(folder, "first", **sections(folder, "orpo", lora={"rank": 4}))
    adapter = folder / "first" / "adapter"
    trained(folder, "new adapter", **sections(folder, "dpo", lora={"rank": 4}))  # Fills the cache.
    base = AutoModelForCausalLM.from_pretrained(folder / "bytes")
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    job = sections(folder, "dpo", lora={"adapter": str(adapter)})

    assert_follows(dpo, model, tiny_job(folder, **job), trained(folder, **job))
