"""`scorepipe compare` shows what `restore` would make, with each combination of settings."""

import json
import shlex

import numpy as np
import pytest
from scipy import stats

import pipeline
from pipeline.cli import main
from pipeline.configuration import build_config, read_arguments
from pipeline.evaluation.ranking import ranked, results_of
from pipeline.workflows.compare.sample import places
from tests.support import noisy_row, results, write_rows
from tests.workflows.archives import archive, levels

pytestmark = pytest.mark.usefixtures("inline")


def configured(settings):
    return build_config(pipeline.CompareConfig, read_arguments(["input=scans", "output=trial", *settings.split()]))


def test_each_picture_is_what_its_command_makes_of_that_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scans = archive(tmp_path / "scans", "a/1.tif", "a/2.tif", "b/1.tif", "b/2.tif")
    tried = ["try.strength=[0.5,2]", "try.model=[builtin:photo,builtin:photo@1]", "limit=2"]
    assert main(["compare", "input=scans", "output=trial", *tried]) == 0
    assert "Tried 4 combinations on 2 of 4 images" in capsys.readouterr().out
    told = json.loads((tmp_path / "trial/summary.json").read_text())
    assert [name[0] for name in told["sample"]] == ["a", "b"]
    assert all(each["seconds"] > 0 and each["psnr"] is None for each in told["trials"])
    assert told["trials"][3]["settings"] == "strength=2 model=builtin:photo@1"
    assert main(shlex.split(told["trials"][3]["command"])[1:]) == 0
    name, pictures = told["sample"][1], tmp_path / "trial/pictures"
    np.testing.assert_array_equal(levels(pictures / "2-4.png"), levels(f"trial-restored/images/{name}.png"))
    np.testing.assert_array_equal(levels(pictures / "2-before.png"), levels(scans / name))
    assert len({(pictures / f"2-{each}.png").read_bytes() for each in "1234"}) == 4

    assert main(["compare", "input=scans", "output=trial", "try.repair=[none]", "limit=1"]) == 0
    assert {file.name for file in pictures.iterdir()} == {"1-before.png", "1-1.png"}
    np.testing.assert_array_equal(levels(pictures / "1-1.png"), levels(pictures / "1-before.png"))


def test_rows_with_a_truth_are_ranked_and_the_command_for_the_best_reaches_its_score(tmp_path):
    rows = [noisy_row(index, index) for index in range(4)] + [noisy_row(4, y_shape=[3, 16, 17])]
    table = write_rows(tmp_path / "rows.parquet", rows, row_group_size=2)
    tried = {"try": {"strength": [0.1, 1, 8]}}
    summary = pipeline.compare(pipeline.CompareConfig(input=table, output=tmp_path / "trial", **tried))
    assert (summary.trials[0].settings, summary.failed, summary.exit_code) == ("strength=1", 1, 3)
    assert all(each.behind_best[1][0] > 0 for each in summary.trials[1:])
    assert f"Best:    {summary.best}" in str(summary)
    assert main(shlex.split(summary.best)[1:]) == 3
    scores = [row["psnr"] for row in results(tmp_path / "trial-restored").values() if row["psnr"]]
    assert summary.trials[0].psnr[0] == pytest.approx(np.mean(scores), abs=0.01)


def test_the_gap_to_the_best_is_paired_and_a_trial_that_skipped_the_hard_row_does_not_win():
    scores = [[30, 20, 10], [31, 21.2, 10.9], [40, 40, None]]
    records = [
        [
            {"place": place, "error": None, "psnr": each, "core_seconds": 2}
            if each
            else {"place": place, "error": "no"}
            for place, each in enumerate(own)
        ]
        for own in scores
    ]
    best, second, last = ranked(results_of([(name, "") for name in "abc"], records, 50))
    assert (best.settings, best.seconds, last.settings, last.psnr, last.failed) == ("b", 100, "c", None, 1)
    assert second.behind_best[1] == pytest.approx(stats.ttest_rel(scores[1], scores[0]).confidence_interval())


def test_the_sample_follows_from_the_seed_and_covers_the_input():
    assert places(1200, 12, 0) == places(1200, 12, 0) != places(1200, 12, 1)
    assert [each // 100 for each in places(1200, 12, 0)] == list(range(12))
    assert places(3, 12, 0) == [0, 1, 2]


def test_a_key_varies_only_for_the_kinds_that_have_it():
    trials = configured("try.solver.step_size=[0.1,0.3] try.solver=[auto,dps] try.repair=[[noise]]").trials()
    chosen = [(each.config.solver.kind, getattr(each.config.solver, "step_size", None)) for each in trials]
    assert chosen == [("auto", None), ("dps", 0.1), ("dps", 0.3)]
    assert [each.config.solver.kind for each in configured("try.solver.step_size=[0.1,0.3]").trials()] == ["dps"] * 2
    (trial,) = configured("solver=dps solver.steps=7 try.solver.step_size=0.2").trials()
    assert (trial.config.solver.steps, trial.config.solver.step_size) == (7, 0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "try is required"),
        ("try.strenght=[1,2]", "strenght cannot be tried"),
        ("try.strength=[]", "is empty"),
        ("try.strength=[1,much]", 'trying strength=much: strength is "much"'),
        ("solver=auto try.solver.step_size=[1,2]", "It belongs to solver.kind=dps"),
        ("try.solver=[auto,dps] try.solver.stpes=[1]", "try.solver.stpes is not a setting"),
        (f"try.seed={list(range(9))} try.tile={list(range(9))}".replace(", ", ","), "81 combinations"),
    ],
)
def test_what_cannot_be_tried_is_refused(settings, message):
    with pytest.raises(pipeline.Refused, match=message):
        configured(settings).trials()
