import pytest

from titanlite.config.schema import Schedule
from titanlite.optimizers.schedule import learning_rate


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 2, "decay_type": "cosine"}, [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ({"warmup_steps": 2, "decay_type": "sqrt"}, [0.5, 1, 1, 0.5, 0.2929, 0.1340]),
        ({"decay_ratio": 0.34, "min_lr_factor": 0.5}, [1, 1, 1, 1, 1, 0.75]),
        ({"decay_ratio": 0.0}, [1] * 6),
        ({"warmup_steps": 200}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
        ({"total_steps": 2, "min_lr_factor": 0.2}, [1, 0.6, 0.2, 0.2, 0.2, 0.2]),
    ],
    ids=str,
)
def test_the_rate_warms_up_holds_and_decays(settings, rates):
    ours = [
        learning_rate(1.0, Schedule(**{"warmup_steps": 0} | settings), 6, step)
        for step in range(1, 7)
    ]
    assert ours == pytest.approx(rates, abs=1e-4)
