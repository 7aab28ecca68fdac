import json
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import ndimage

from pipeline.cli import main
from pipeline.data.storage import lease
from pipeline.data.storage.location import Location
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Mask
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from tests.support import NOISE, code_blocks, crop, noisy_row, pixels, png, results, small_prior, snapshot, write_rows

pytestmark = pytest.mark.usefixtures("inline")

SHAPES = [(3, 33, 47), (3, 16, 24), (1, 28, 28), (3, 1, 1)]
BAD = {
    "nan": ({"y": [float("nan")] * 768}, "NaN"),
    "short": ({"y_shape": [3, 16, 17]}, "y has 768 values, but y_shape [3, 16, 17] needs 816"),
    "unknown": ({"operator": '{"kind": "os.system"}'}, '"os.system" is unknown'),
    "no-kernel": ({"operator": '{"kind": "blur"}'}, "kernel"),
    "<b>bytes</b>": ({"y": [200.0] * 768}, "divide 8-bit values by 255"),
    "../up": ({}, ".."),
    "raises": ({"operator": '{"kind": "fragile"}', "fate": [1.0], "fate_shape": [1]}, "this row is cursed"),
}


def restore(*arguments):
    return main(["restore", "plugins=tests.plugins.operators", *map(str, arguments)])


def mixed_rows():
    rows = [noisy_row(f"plain-{index}", index, note=f"note {index}") for index in range(8)]
    rows += [noisy_row(f"shape-{index}", index, shape) for index, shape in enumerate(SHAPES)]
    rows += [noisy_row(name) | cells for name, (cells, _) in BAD.items()]
    x, kernel, mask = crop(3), np.array([[0, 0, 0], [0, 0.5, 0.5], [0, 0, 0]]), np.eye(16) == 0
    blurred = ndimage.convolve(x, kernel[None], mode="mirror")
    truth = {"x": None, "truth": {"bytes": png(x), "path": None}}
    exact = json.dumps({"kind": "gaussian", "sigma": 0})
    return [
        *rows,
        noisy_row(
            "kernel", 3, y=blurred.ravel().tolist(), kernel=kernel.ravel(), kernel_shape=[3, 3], noise=exact, **truth
        ),
        noisy_row("holes", 3, y=np.where(mask, x, np.nan).ravel().tolist(), mask=mask.ravel(), mask_shape=[16, 16]),
        noisy_row("small", 3, y=x.reshape(3, 8, 2, 8, 2).mean((2, 4)).ravel().tolist(), y_shape=[3, 8, 8])
        | {"operator": '{"kind": "downsample", "filter": "area"}'},
        noisy_row("scaled", 3, y=(100 * x).ravel().tolist(), operator='{"kind": "scaled"}'),
        noisy_row("counts", 3, y=[0.0, 300 / 255] * 384, noise='{"kind": "poisson", "peak": 255}', x=None),
        noisy_row("spared", 0, operator='{"kind": "fragile"}', fate=[0.0], fate_shape=[1]),
        noisy_row("/up", 5, x=None),
    ]


@pytest.fixture(scope="module")
def mixed(inline, prior_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_rows(folder / "in" / "rows.parquet", mixed_rows())
    code = restore(f"input={folder}/in", f"output={folder}/out", f"model={prior_folder}", "batch_size=8")
    return folder, code, results(folder / "out")


def test_bad_rows_fail_with_their_cause_and_all_others_are_restored(mixed):
    _, code, rows = mixed
    assert code == 3
    assert rows.keys() == {row["id"] for row in mixed_rows()}
    assert {name for name, row in rows.items() if row["status"] == "failed"} == BAD.keys()
    for name, (_, cause) in BAD.items():
        assert cause in rows[name]["error"]
        assert rows[name]["image"] is None


def test_a_result_has_the_size_and_channels_of_its_unknown(mixed):
    rows = mixed[2]
    assert [pixels(rows[f"shape-{index}"]).shape for index in range(len(SHAPES))] == SHAPES
    assert pixels(rows["small"]).shape == (3, 16, 16)


def test_each_row_is_solved_with_its_own_operator(mixed):
    rows = mixed[2]
    for name, least in {"kernel": 32, "holes": 25, "small": 20, "scaled": 45}.items():
        assert rows[name]["psnr"] > least, name
    assert rows["plain-3"]["psnr"] == pytest.approx(
        -10 * np.log10(np.mean((pixels(rows["plain-3"]) / 255 - crop(3)) ** 2)), abs=0.05
    )


def test_a_row_without_a_truth_has_no_metrics_and_other_columns_are_carried(mixed):
    rows = mixed[2]
    assert (rows["/up"]["psnr"], rows["/up"]["ssim"]) == (None, None)
    assert "/" not in rows["/up"]["image"]["path"]
    assert [rows[f"plain-{index}"]["note"] for index in range(8)] == [f"note {index}" for index in range(8)]


def test_results_have_every_column_and_a_format_version(mixed):
    schema = pq.read_schema(next((mixed[0] / "out" / "results").iterdir()))
    assert (
        " ".join(schema.names) == "id status error image x x_shape residual psnr ssim model input_digest details note"
    )
    assert schema.metadata[b"scorepipe.format_version"] == b"1"


def test_summary_and_report_tell_what_happened(mixed):
    folder, _, rows = mixed
    summary = json.loads((folder / "out" / "summary.json").read_text())
    flagged = sum("poor_fit" in json.loads(row["details"])["flags"] for row in rows.values() if row["status"] == "ok")
    done = {"rows": len(rows), "ok": len(rows) - len(BAD), "failed": len(BAD), "flagged": flagged}
    assert summary["counts"] == done | {"skipped": 0, "ignored": 0}
    assert summary["metrics"]["psnr"] == pytest.approx(np.mean([row["psnr"] for row in rows.values() if row["psnr"]]))
    assert 0 < summary["solve_seconds"] < summary["seconds"]
    page = (folder / "out" / "report.html").read_text()
    for text in ("Measurement", "Truth", "Worst rows", "this row is cursed", "&lt;b&gt;bytes"):
        assert text in page
    assert "<b>bytes" not in page


def test_a_second_run_redoes_only_what_is_new_changed_or_failed(mixed, prior_folder, tmp_path):
    folder, _, before = mixed
    shutil.copytree(folder / "out", tmp_path / "out")
    rows = {row["id"]: row for row in mixed_rows()}
    rows |= {"nan": noisy_row("nan"), "plain-0": noisy_row("plain-0", 20), "new": noisy_row("new")}
    write_rows(folder / "in" / "rows.parquet", list(rows.values()))
    code = restore(f"input={folder}/in", f"output={tmp_path}/out", f"model={prior_folder}", "max_failed_rows=30%")
    after = results(tmp_path / "out")
    assert code == 0
    assert after.keys() == rows.keys()
    assert {name for name in before if before[name] != after[name]} == {"nan", "plain-0"}
    assert after["nan"]["status"] == "ok"
    assert (
        json.loads((tmp_path / "out" / "summary.json").read_text())["counts"]["skipped"] == len(before) - len(BAD) - 1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed was 0, and is now 1"),
        ("solver.kind=dps", 'solver.kind was "auto"'),
        ("format=tensor", "format"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_changed(mixed, prior_folder, capsys, change, message):
    folder = mixed[0]
    before = snapshot(folder)
    assert restore(f"input={folder}/in", f"output={folder}/out", f"model={prior_folder}", change) == 2
    assert message in capsys.readouterr().err
    assert snapshot(folder) == before


def test_other_weights_and_another_input_are_refused(mixed, prior_folder, tmp_path, capsys):
    folder = mixed[0]
    small_prior(seed=1).save(tmp_path / "other")
    write_rows(tmp_path / "in.parquet", [noisy_row("plain-0", 9)])
    assert restore(f"input={folder}/in", f"output={folder}/out", f"model={tmp_path}/other") == 2
    assert "model was" in capsys.readouterr().err
    assert restore(f"input={tmp_path}/in.parquet", f"output={folder}/out", f"model={prior_folder}") == 2
    assert "input was" in capsys.readouterr().err


@pytest.mark.usefixtures("cluster")
def test_dps_gives_a_row_the_same_alone_inline_and_in_batches_on_two_workers_that_both_work(prior_folder, tmp_path):
    rows = [noisy_row(index, index, noise=None) for index in range(16)]
    common = (f"model={prior_folder}", "solver.kind=dps", "solver.steps=12", "noise.sigma=0.05", "precision=fp32")
    forwards, backwards = write_rows(tmp_path / "a.parquet", rows), write_rows(tmp_path / "b.parquet", rows[::-1])
    assert restore(f"input={forwards}", f"output={tmp_path}/two", "workers=2", "engine=ray", *common) == 0
    assert restore(f"input={backwards}", f"output={tmp_path}/one", "workers=1", "batch_size=1", "limit=4", *common) == 0
    together, alone = results(tmp_path / "two"), results(tmp_path / "one")
    assert json.loads((tmp_path / "two" / "summary.json").read_text())["rows_by_worker"] == [8, 8]
    assert alone.keys() == {12, 13, 14, 15}
    for index, row in alone.items():
        assert np.abs(pixels(row) - pixels(together[index])).max() <= 1
        assert row["input_digest"] == together[index]["input_digest"]
    assert pq.read_table(tmp_path / "one" / "results").schema.field("id").type == pa.int64()


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_rows_that_end_their_workers_process_fail_alone_after_two_deaths_each(prior_folder, tmp_path):
    fragile = {
        "operator": json.dumps({"kind": "fragile", "record": f"{tmp_path}/deaths"}),
        "fate_shape": [1],
        "noise": NOISE,
    }
    file = write_rows(
        tmp_path / "in.parquet", [noisy_row(index, index, fate=[2.0 * (index != 1)], **fragile) for index in range(3)]
    )
    assert restore(f"input={file}", f"output={tmp_path}/out", f"model={prior_folder}", "workers=1", "engine=ray") == 3
    rows = results(tmp_path / "out")
    assert [rows[index]["status"] for index in range(3)] == ["failed", "ok", "failed"]
    assert "process ended 2 times" in rows[0]["error"]
    assert len((tmp_path / "deaths").read_text()) <= 5


def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_stay_small(prior_folder, tmp_path):
    greedy = json.dumps({"kind": "greedy", "record": f"{tmp_path}/sizes"})
    file = write_rows(tmp_path / "in.parquet", [noisy_row(index, index, operator=greedy) for index in range(24)])
    settings = ["workers=1", "batch_size=12", "solver.steps=1"]
    assert restore(f"input={file}", f"output={tmp_path}/out", f"model={prior_folder}", *settings) == 0
    assert [row["status"] for row in results(tmp_path / "out").values()] == ["ok"] * 24
    sizes = [int(size) for size in (tmp_path / "sizes").read_text().split() if size != "1"]
    assert (sizes[:2], set(sizes[2:])) == ([12, 6], {3})


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_finished_row_is_stored_while_a_slow_one_is_still_at_work(prior_folder, tmp_path):
    """Ray lets an actor take its batches in any order, so whichever row comes second is the slow one."""
    files = {"until": f"{tmp_path}/out/results/*.parquet", "first": f"{tmp_path}/first"}
    rows = [noisy_row(name, operator=json.dumps({"kind": "patient", "name": name, **files})) for name in "ab"]
    file = write_rows(tmp_path / "in.parquet", rows)
    assert restore(f"input={file}", f"output={tmp_path}/out", f"model={prior_folder}", "workers=1", "engine=ray") == 0
    ids = [pq.read_table(part)["id"].to_pylist() for part in sorted((tmp_path / "out" / "results").iterdir())]
    assert ids == ([["a"], ["b"]] if (tmp_path / "first").read_text() == "a" else [["b"], ["a"]])


def test_a_second_job_on_an_output_is_refused_while_the_first_lives(prior_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lease, "WAIT_SECONDS", 0.1)
    file = write_rows(tmp_path / "in.parquet", [noisy_row(0)])
    with lease.leased(Location.parse(f"{tmp_path}/out", "output"), "output", print):
        assert restore(f"input={file}", f"output={tmp_path}/out", f"model={prior_folder}") == 2
    assert "is in use by a running job" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_the_job_fails_no_row_and_the_next_run_goes_on(prior_folder, tmp_path, small_disk, capsys):
    file = write_rows(tmp_path / "in.parquet", [noisy_row(index, index) for index in range(100)])
    arguments = (f"input={file}", f"output={small_disk}", f"model={prior_folder}", "workers=1")
    assert restore(*arguments) == 1
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert not list(small_disk.rglob(".*"))
    subprocess.run(["mount", "-o", "remount,size=4m", small_disk], check=True)
    assert restore(*arguments) == 0
    assert [row["status"] for row in results(small_disk).values()] == ["ok"] * 100


def test_samples_give_a_spread_map_that_duckdb_reads_and_belong_to_the_output(
    tmp_path, monkeypatch, prior_folder, capsys
):
    monkeypatch.chdir(tmp_path)
    mask = np.broadcast_to(np.arange(24) < 12, (16, 24))
    row = noisy_row("a", 3, (3, 16, 24), mask=mask.ravel(), mask_shape=[16, 24])
    write_rows(tmp_path / "in.parquet", [row])
    job = ["input=in.parquet", "output=restored", f"model={prior_folder}", "format=tensor", "solver.steps=1"]
    assert restore(*job, "samples=4", "workers=1") == 0
    names = {}
    exec(dict(code_blocks("formats.md", "The spread map"))["python"], names)
    y, seen = torch.tensor(row["y"]).reshape(1, 3, 16, 24), torch.tensor(mask[None]).float()
    problem = Problem(y, Mask(), Gaussian(sigma=0.05), {"mask": seen}, (3, 16, 24))
    expected = solve(small_prior().place(torch.device("cpu")), problem, Auto(steps=1), seed=0, ids="a", samples=4)
    spread = expected.spread[0].square().mean(dim=0).sqrt().numpy()
    np.testing.assert_allclose(names["spread"], spread, atol=spread.max() / 400)
    np.testing.assert_allclose(results("restored")["a"]["x"], expected.x.ravel(), atol=1 / 255)
    assert spread[~mask].mean() > 1.5 * spread[mask].mean()
    assert f"<figcaption>Spread, 0 to {spread.max():.2g}<" in (tmp_path / "restored" / "report.html").read_text()
    assert restore(*job) == 2
    assert "samples was 4, and is now 1" in capsys.readouterr().err
