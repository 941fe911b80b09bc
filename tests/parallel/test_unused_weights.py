import pytest
import torch

from tests.tiny import reference_model, trained, write_examples
from titanlite.errors import JobError
from titanlite.objectives.next_token import NextToken


class SmallStates(NextToken):
    def __call__(self, head, batch):
        with torch.no_grad():
            sums = super().__call__(head, batch)
        return sums._replace(loss=head.hidden.square().sum())


def test_a_trained_weight_that_the_loss_leaves_out_is_named(tmp_path):
    reference_model("llama2", tmp_path / "model")
    write_examples(tmp_path / "data.jsonl")
    with pytest.raises(JobError, match=r"trains lm_head\.weight, but the objective's loss"):
        trained(tmp_path, objective={"name": f"{__name__}:SmallStates"})
