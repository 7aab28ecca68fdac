import pytest

from pipeline.training.divergence import DivergenceCheck


def first_fault(losses):
    check = DivergenceCheck()
    verdicts = (check.verdict(step, loss, 1.0, step == len(losses)) for step, loss in enumerate(losses, 1))
    return next(((step, fault) for step, fault in enumerate(verdicts, 1) if fault), (None, None))


@pytest.mark.parametrize(
    ("losses", "step"),
    [
        ([1, 0.9, 1.2, 0.8], None),
        ([1] * 30 + [500] + [0.5] * 30, None),
        ([1, 50, 1e4, 1, 1], 3),
        ([1, 0.9, float("nan"), 1], 3),
        ([0.5] * 100 + [20] * 20, 120),
    ],
    ids=["short", "a spike that passes", "explosion", "nan", "a bad end"],
)
def test_a_run_is_stopped_if_it_explodes_or_ends_worse_than_untrained(losses, step):
    assert first_fault(losses)[0] == step
