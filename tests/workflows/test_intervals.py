"""The spread as floats, the draws, and calibrated bounds, from `restore` on measurements."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline.cli import main
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.networks.prior import Prior
from pipeline.workflows.restore import calibrator
from tests.support import code_blocks, crop, png, results, small_prior, snapshot, write_rows

pytestmark = pytest.mark.usefixtures("inline")

SHAPE = (3, 16, 16)
PAGES = [(12, 16), (8, 8)]


def holed(name, index, **cells):
    """A smooth random picture that lacks a third of its columns."""
    generator = np.random.default_rng(index)
    x = 0.5 + 0.03 * generator.standard_normal(SHAPE).cumsum(axis=2)
    mask = np.broadcast_to(np.arange(16) < 11, SHAPE[1:])
    y = x + 0.01 * generator.standard_normal(SHAPE)
    row = {"id": name, "y": y.ravel().tolist(), "y_shape": SHAPE, "mask": mask.ravel(), "mask_shape": SHAPE[1:]}
    return row | {"x": x.ravel().tolist(), "noise": '{"kind": "gaussian", "sigma": 0.01}'} | cells


def rows(count, first=0, **cells):
    return [holed(f"r{index:03}", index, **cells) for index in range(first, first + count)]


def tensor(row, name):
    return np.reshape(row[name], row[f"{name}_shape"])


@pytest.fixture
def restore(tmp_path, monkeypatch, prior_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.workflows.common.output_dir.can_track", lambda: False)
    write_rows(tmp_path / "in.parquet", rows(3))
    write_rows(tmp_path / "known.parquet", rows(4, 100))
    job = ["restore", "input=in.parquet", "output=out", f"model={prior_folder}", "solver.steps=1", "samples=2"]

    def run(*more):
        keys = dict(each.split("=") for each in (*job[1:], *more))
        return main(["restore", *(f"{key}={value}" for key, value in keys.items())])

    return run


@pytest.fixture
def solved(monkeypatch):
    """The ids of the rows that are solved. The job is stopped on coming to one that the test adds to `solved.fatal`."""

    class Solved(list):
        fatal = frozenset()

    ids, solve = Solved(), RestoreRowsTask._solve

    def watched(self, problems, own, *rest):
        if ids.fatal & set(own):
            raise OSError("stopped")
        ids.extend(own)
        return solve(self, problems, own, *rest)

    monkeypatch.setattr(RestoreRowsTask, "_solve", watched)
    return ids


BOUNDED = ("interval=0.9", "calibration=known.parquet")


def test_bounds_cover_other_rows_are_narrower_than_a_constant_width_and_are_reported(restore, tmp_path, capsys):
    given = rows(24) + rows(1, 50, x=None)
    write_rows(tmp_path / "in.parquet", given)
    write_rows(tmp_path / "known.parquet", rows(24, 100) + rows(1, 200, x=None) + rows(1, 201, y=[np.nan] * 768))
    assert restore(*BOUNDED, "format=tensor", "samples=4") == 0
    found, summary = results("out"), json.loads((tmp_path / "out/summary.json").read_text())
    x, lower, upper = (np.array([tensor(found[row["id"]], name) for row in given]) for name in ("x", "lower", "upper"))
    truth = np.reshape([row["x"] for row in given[:-1]], (-1, *SHAPE))
    coverage = ((lower[:-1] <= truth) & (truth <= upper[:-1])).mean()
    assert 0.88 < coverage < 0.92
    assert (upper - lower).mean() < 2 * np.quantile(np.abs(x[:-1] - truth), coverage)
    assert ((lower < x) & (x < upper)).all()
    assert summary["metrics"]["coverage"] == pytest.approx(coverage, abs=1e-4)
    assert summary["metrics"]["interval_width"] == pytest.approx((upper - lower).mean())
    assert [(each["rows"], each["level"]) for each in summary["calibration"]] == [(24, 0.9)]
    printed, report = capsys.readouterr(), (tmp_path / "out/report.html").read_text()
    assert "Calibrated on 24 rows" in printed.out
    assert '1 row of the calibration failed, such as known.parquet, id "r201"' in printed.err
    assert all(f"<figcaption>{each}" in report for each in ("Lower bound", "Upper bound", "Width", "Truth outside"))


def test_the_result_and_its_spread_are_the_mean_and_deviation_of_the_kept_draws(restore):
    assert restore("samples=3", "keep_draws=true", "format=tensor") == 0
    assert restore("samples=3", "output=plain") == 0
    for name, row in results("out").items():
        draws = tensor(row, "draws")
        assert draws.shape == (3, *SHAPE)
        np.testing.assert_allclose(tensor(row, "x"), draws.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(tensor(row, "spread"), draws.std(axis=0, ddof=1), atol=1e-6)
        assert results("plain")[name]["spread"] == row["spread"]
        assert "draws" not in results("plain")[name]


def test_with_a_priors_own_range_a_job_stores_all_in_the_datas_units(restore, tmp_path):
    def in_units(values):
        return 3000 * np.array(values) - 1000

    keys, plain = (*BOUNDED, "keep_draws=true", "precision=fp32", "limit=1"), small_prior()
    assert restore(*keys) == 0
    Prior(plain.card.model_copy(update={"range": (-1000, 2000)}), plain.network).save("ranged")
    for name, given in {"in": rows(3), "known": rows(4, 100)}.items():
        scaled = [row | {"x": in_units(row["x"]), "y": in_units(row["y"]), "noise": '{"sigma": 30}'} for row in given]
        write_rows(tmp_path / f"{name}.parquet", scaled)
    assert restore(*keys, "model=ranged", "output=units") == 0
    expected, row = results("out")["r000"], results("units")["r000"]
    for name in ("draws", "lower", "upper"):
        np.testing.assert_allclose(row[name], in_units(expected[name]), atol=3)
    np.testing.assert_allclose(row["spread"], 3000 * np.array(expected["spread"]), atol=3)


def test_the_manuals_commands_give_bounds(restore, tmp_path, prior_folder):
    for folder, count in {"known": 4, "others": 1}.items():
        (tmp_path / folder).mkdir()
        for index in range(count):
            (tmp_path / folder / f"{index}.png").write_bytes(png(crop(count + index)))
    (_, commands), (_, program) = code_blocks("uncertainty.md", "Bounds from a job")
    for _, job, *keys in map(str.split, commands.splitlines()):
        assert main([job, *keys, *([f"model={prior_folder}", "solver.steps=1"] if job == "restore" else [])]) == 0
    exec(program, names := {})
    assert (names["lower"] < names["upper"]).all()


def test_an_output_whose_spread_is_only_a_picture_goes_on(restore, tmp_path):
    assert restore("limit=1") == 0
    (part,) = (tmp_path / "out/results").iterdir()
    pq.write_table(pq.read_table(part).drop_columns(["spread", "spread_shape"]), part)
    assert restore() == 0
    found = results("out")
    assert [found[name]["spread_shape"] for name in sorted(found)] == [None, list(SHAPE), list(SHAPE)]
    assert all(json.loads(row["details"])["spread"]["png"] for row in found.values())


def test_an_inputs_own_column_called_spread_is_still_carried(restore, tmp_path, capsys):
    write_rows(tmp_path / "in.parquet", rows(1, spread="wide", lower=1))
    assert restore() == 0
    assert results("out")["r000"]["spread"] == "wide"
    assert restore(*BOUNDED, "output=other") == 2
    assert 'a column "lower"' in capsys.readouterr().err


def test_a_stopped_job_goes_on_with_its_calibration_and_gives_the_bounds_of_a_whole_one(restore, solved, tmp_path):
    job = (*BOUNDED, "batch_size=1")
    for fatal in ("r102", "r001"):
        solved.fatal = {fatal}
        assert restore(*job) == 1
    solved.fatal = set()
    shutil.move("known.parquet", "moved.parquet")
    assert restore(*job, "calibration=moved.parquet") == 0
    assert solved == ["r100", "r101", "r102", "r103", "r000", "r001", "r002"]
    assert not (tmp_path / "out" / calibrator.SCORES).exists()
    assert restore(*job, "calibration=moved.parquet", "output=whole") == 0
    assert results("out") == results("whole")


def test_scores_of_other_settings_are_not_used(restore, solved):
    solved.fatal = {"r102"}
    assert restore(*BOUNDED, "batch_size=1") == 1
    solved.fatal = set()
    assert restore(*BOUNDED, "batch_size=1", "samples=3", "limit=1") == 0
    assert solved == ["r100", "r101", "r100", "r101", "r102", "r103", "r000"]


def test_an_output_never_mixes_two_calibrations(restore, tmp_path, capsys):
    assert restore(*BOUNDED, "limit=1") == 0
    before = snapshot("out")
    assert restore(*BOUNDED, "interval=95%") == restore() == 2
    write_rows(tmp_path / "known.parquet", rows(4, 101))
    assert restore(*BOUNDED) == 2
    refusals = capsys.readouterr().err
    assert "interval was 0.9, and is now 0.95" in refusals
    assert refusals.count('calibration was "4 rows with the digest') == 2
    assert snapshot("out") == before


def test_a_large_calibration_is_sampled_whatever_its_order(restore, solved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibrator, "MOST_ROWS", 4)
    write_rows(tmp_path / "known.parquet", rows(9), row_group_size=2)
    assert restore(*BOUNDED, "input=known.parquet") == 0
    assert len(solved) == 4 + 9
    assert "has 4 of the input's rows, so their coverage is no test" in capsys.readouterr().out
    write_rows(tmp_path / "known.parquet", rows(9)[::-1])
    assert restore(*BOUNDED, "input=known.parquet") == 0
    assert len(solved) == 4 + 9


def test_a_row_that_is_unlike_the_calibration_fails_alone(restore, tmp_path):
    sparse = np.broadcast_to(np.arange(16) < 3, SHAPE[1:]).ravel()
    others = [holed("noisy", 1, noise='{"sigma": 0.1}'), holed("sparse", 2, mask=sparse)]
    write_rows(tmp_path / "in.parquet", others + rows(1))
    assert restore(*BOUNDED) == 3
    found = results("out")
    assert "noise.sigma=0.1, but the calibration is for" in found["noisy"]["error"]
    assert "measured values for each unknown one" in found["sparse"]["error"]
    assert found["r000"]["upper_shape"] == list(SHAPE)


@pytest.mark.parametrize(
    ("known", "keys", "cause"),
    [
        (rows(3), BOUNDED, "at least 4 usable rows with a truth for one operator and noise, and has 3"),
        (rows(4, x=None), BOUNDED, "has no row with a truth"),
        (rows(4, y_shape=[3]), BOUNDED, "4 rows of the calibration failed, such as known.parquet"),
        (rows(4, noise='{"sigma": 0.2}'), BOUNDED, "suits no row of the input"),
        (rows(4, operator='{"kind": "identity"}'), BOUNDED, "but the calibration is for operator.kind=identity"),
        (rows(4), (*BOUNDED, "samples=1"), "interval needs several draws"),
        (rows(4), ("keep_draws=true", "samples=1"), "keep_draws needs several draws"),
        (rows(4), ("interval=0.9",), "interval needs calibration"),
        (rows(4), ("calibration=known.parquet",), "such as interval=0.9"),
        (rows(4), (*BOUNDED, "interval=90"), "interval"),
        (rows(4), (*BOUNDED, "calibration=nowhere"), "calibration"),
        (rows(4), (*BOUNDED, "calibration=photos"), "holds no Parquet"),
        (rows(4), (*BOUNDED, "input=photos"), "interval is for measurements"),
        (rows(4), ("keep_draws=true", "input=photos"), "keep_draws is for measurements"),
    ],
)
def test_what_cannot_give_bounds_is_refused_before_anything_is_written(restore, tmp_path, capsys, known, keys, cause):
    write_rows(tmp_path / "known.parquet", known)
    (tmp_path / "photos").mkdir()
    Image.new("L", (8, 8)).save("photos/a.png")
    assert restore(*keys) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_two_workers_calibrate_as_one_process_does(restore, cluster):
    assert restore(*BOUNDED, "precision=fp32") == restore(*BOUNDED, "precision=fp32", "output=ray", "workers=2") == 0
    for name, row in results("out").items():
        np.testing.assert_allclose(results("ray")[name]["upper"], row["upper"], atol=2e-3)


def test_an_archive_gets_each_pages_spread_as_floats_which_verify_checks(restore, tmp_path):
    (tmp_path / "photos").mkdir()
    first, second = (Image.fromarray(np.random.default_rng(0).integers(99, size=size, dtype="u1")) for size in PAGES)
    first.save("photos/a.tif", save_all=True, append_images=[second])
    assert restore("input=photos", "noise.sigma=0.05") == 0
    record = json.loads(results("out")["a.tif"]["details"])["spread"]
    with np.load("out/images/a.tif.spread.npz") as floats:
        assert [(floats[name].shape, floats[name].dtype) for name in floats] == [((1, *size), "f4") for size in PAGES]
        shown = np.asarray(Image.open(tmp_path / "out" / record["path"])) / 255 * record["max"]
        np.testing.assert_allclose(floats["page_1"][0], shown, atol=record["max"] / 400)
    assert "images/a.tif.spread.npz" in (tmp_path / "out/SHA256SUMS").read_text()
    assert main(["verify", "output=out"]) == 0
    (tmp_path / "out/images/a.tif.spread.npz").write_bytes(b"cut short")
    assert main(["verify", "output=out"]) != 0
