"""`scorepipe restore input=scans output=restored`, with the prior that is built in."""

import hashlib
import json
import os
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy import ndimage

import pipeline
from pipeline.cli import main
from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.datasets.sources import find_images, read_chunk
from pipeline.data.images.codec import decode
from pipeline.data.storage.location import Location
from pipeline.inference.tasks.folder_reader import FolderReader
from tests.support import noisy_row, photograph, psnr, results, snapshot, with_noise, write_rows

pytestmark = pytest.mark.usefixtures("inline")

CLEAN = photograph(144, 160)
NOISY = with_noise(CLEAN, 20)
DEEP = np.dstack([with_noise(CLEAN[..., 1], 20).astype("u2") * 257, np.arange(144 * 160, dtype="u2").reshape(144, 160)])
LONG = "ü" * 124 + ".png"


def save(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, **options)


def read(file):
    return np.asarray(Image.open(file))


def details(output, name):
    return json.loads(results(output)[name]["details"])


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, exif = tmp_path_factory.mktemp("scans"), Image.Exif()
    exif[0x0112] = 6
    save(folder / "a.png", NOISY)
    save(folder / "a.jpg", np.rot90(CLEAN), quality=98, exif=exif)
    save(folder / "Ящик 1" / "写真 #1?.JPG", NOISY, format="PNG")
    save(folder / "no extension", CLEAN[:1, :1], format="BMP")
    save(folder / os.fsdecode(b"caf\xe9.png"), CLEAN[:9, :33])
    save(folder / LONG, CLEAN[:9, :9])
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(DEEP))
    with tifffile.TiffWriter(folder / "pages.tif") as writer:
        writer.write(NOISY, tile=(32, 32)), writer.write(NOISY[:40, :50, 0])
    (folder / "half.jpg").write_bytes((folder / "a.jpg").read_bytes()[:2000])
    for name in ("Thumbs.db", ".DS_Store", "._a.jpg", "notes.txt"):
        (folder / name).write_bytes(b"\xd0\xcf\x11\xe0 not a picture")
    write_rows(folder / "catalogue.parquet", [{"file": "a.png", "caption": "A motorcycle"}])
    return folder


@pytest.fixture(scope="module")
def restored(inline, scans):
    """Inside the input, and in two runs."""
    before, output = snapshot(scans), scans / "restored"
    trial = pipeline.restore(pipeline.RestoreConfig(input=scans, output=output, limit=2))
    first = snapshot(output / "images")
    full = pipeline.restore(pipeline.RestoreConfig(input=scans, output=output))
    assert before.items() <= snapshot(scans).items()
    assert len(first) == 2
    assert first.items() <= snapshot(output / "images").items()
    return output, trial, full


def test_a_trial_estimates_the_rest_and_the_full_run_goes_on_from_it(restored):
    _, trial, full = restored
    assert (trial.ok, full.ok, full.skipped, full.failed, full.ignored) == (2, 8, 2, 1, 5)
    assert trial.seconds_left > 0
    assert "The other 7 will take about" in str(trial)
    assert "Skipped 5 files of other kinds" in str(full)
    assert full.seconds_left is None


def test_each_file_has_one_row_and_a_copy_under_its_own_name(restored, scans):
    output, rows = restored[0], results(restored[0])
    paths = {name: row["image"] and row["image"]["path"] for name, row in rows.items()}
    assert len(paths.pop(LONG).encode()) <= len("images/") + 255
    assert paths == {
        "a.jpg": "images/a.jpg.png",
        "a.png": "images/a.png.png",
        "Ящик 1/写真 #1?.JPG": "images/Ящик 1/写真 #1?.JPG.png",
        "no extension": "images/no extension.png",
        "caf%E9.png": "images/caf%E9.png.png",
        "deep.png": "images/deep.png.png",
        "pages.tif": "images/pages.tif.tif",
        "half.jpg": None,
    }
    assert "half.jpg: the JPEG file is damaged or cut short" in rows["half.jpg"]["error"]
    content = (output / "images/a.png.png").read_bytes()
    assert (rows["a.png"]["image"]["bytes"], rows["pages.tif"]["image"]["bytes"]) == (content, None)
    assert details(output, "a.png")["sha256"] == hashlib.sha256(content).hexdigest()
    assert rows["a.png"]["input_digest"] == hashlib.sha256((scans / "a.png").read_bytes()).hexdigest()


def test_noise_is_found_and_removed_and_a_clean_photograph_stays(restored, scans):
    output = restored[0]
    assert details(output, "a.png")["estimated_noise"] == pytest.approx(20 / 255, rel=0.08)
    assert psnr(read(output / "images/a.png.png"), CLEAN) > psnr(NOISY, CLEAN) + 7
    upright = np.asarray(ImageOps.exif_transpose(Image.open(scans / "a.jpg")))
    assert psnr(read(output / "images/a.jpg.png"), upright) > 40


def test_grey_depth_alpha_and_pages_stay(restored):
    deep = imagecodecs.png_decode((restored[0] / "images/deep.png.png").read_bytes())
    np.testing.assert_array_equal(deep[..., 1], DEEP[..., 1], strict=True)
    assert (deep[..., 0] % 257).any()
    assert psnr(deep[..., 0] / 257, CLEAN[..., 1]) > psnr(DEEP[..., 0] / 257, CLEAN[..., 1]) + 6
    first, second = (page.asarray() for page in tifffile.TiffFile(restored[0] / "images/pages.tif.tif").pages)
    assert psnr(first, CLEAN) > 30
    assert second.shape == (40, 50)


def test_a_copy_says_what_restored_it(restored):
    record = Image.open(restored[0] / "images/a.png.png").info["Restored"]
    told = json.loads(record[record.index("{") :])
    assert told["model"] == f"builtin:photo#{pipeline.load_prior('builtin:photo').digest()[:16]}"
    assert (told["solver"]["kind"], told["operator"]["kind"], told["strength"]) == ("auto", "identity", 1)


def test_the_results_can_be_trained_on_even_where_they_only_point_at_a_file(restored):
    source = find_images(Location.parse(str(restored[0] / "results"), "input"))
    entries = {each.id: each.content for chunk in source.chunks for each in read_chunk(source.root, chunk)}
    assert entries["pages.tif"] == (restored[0] / "images/pages.tif.tif").read_bytes()


def test_a_rerun_does_what_changed_or_was_deleted_and_reads_no_output(restored, scans, tmp_path):
    copy = shutil.copytree(scans, tmp_path / "scans")
    shutil.copytree(copy / "restored", copy / "an earlier try")
    (copy / "restored/images/no extension.png").unlink()
    save(copy / "pages.tif", CLEAN[:8, :8])
    (copy / "a.jpg").write_bytes(b"")
    summary = pipeline.restore(pipeline.RestoreConfig(input=copy, output=copy / "restored"))
    assert (summary.ok, summary.skipped, summary.failed) == (7, 5, 2)
    names = {file.name for file in (copy / "restored/images").iterdir()}
    assert names >= {"no extension.png", "pages.tif.png", "a.jpg.png"}
    assert "pages.tif.tif" not in names
    with pytest.raises(pipeline.Refused, match="strength was null, and is now 2"):
        pipeline.restore(pipeline.RestoreConfig(input=copy, output=copy / "restored", strength=2))


def test_masks_mend_what_is_white_in_them_and_bad_ones_fail_by_name(tmp_path, capsys):
    scratch = np.zeros(CLEAN.shape[:2], bool)
    scratch[:, 80:83] = scratch[70] = True
    scans, masks = tmp_path / "scans", tmp_path / "scans" / "masks"
    for name, pixels in {"box/clean.tif": CLEAN, "noisy.png": NOISY}.items():
        save(scans / name, np.where(scratch[..., None], np.uint8(255), pixels))
    save(masks / "box/CLEAN.png", scratch), save(masks / "noisy.png.png", scratch), save(masks / "stray.png", scratch)
    bad = {"size": scratch[1:], "dark": scratch.astype("u1"), "inverted": ~scratch, "painted": CLEAN}
    for name, mask in bad.items():
        save(scans / f"{name}.png", CLEAN), save(masks / f"{name}.png", mask)
    save(scans / "without.png", CLEAN[:20, :20])
    assert main(["restore", f"input={scans}", f"masks={masks}", f"output={tmp_path}/out", "format=TIF"]) == 3
    assert "such as stray.png" in capsys.readouterr().err
    clean, noisy = (read(tmp_path / "out/images" / name) for name in ("box/clean.tif.tif", "noisy.png.tif"))
    assert psnr(clean[scratch], CLEAN[scratch]) > 24
    assert psnr(clean[~scratch], CLEAN[~scratch]) > 40
    assert psnr(noisy, CLEAN) > psnr(NOISY, CLEAN) + 7
    errors = {name: row["error"] for name, row in results(tmp_path / "out").items() if row["error"]}
    assert errors.keys() == {"size.png", "dark.png", "inverted.png", "painted.png"}
    assert "its mask is 160×143, but the image is 160×144" in errors["size.png"]
    assert "only white marks damage" in errors["dark.png"]
    assert "Invert it" in errors["inverted.png"]
    assert "neither black nor white" in errors["painted.png"]


def test_a_kernel_deblurs_and_an_image_that_it_did_not_blur_is_flagged(tmp_path):
    kernel = np.full((5, 5), 1 / 25)
    np.save(tmp_path / "kernel.npy", kernel)
    blurred = with_noise(ndimage.convolve(CLEAN.astype(float), kernel[..., None], mode="mirror"), 2)[:96, :96]
    save(tmp_path / "scans/blurred.png", blurred)
    save(tmp_path / "scans/stripes.png", (np.indices((40, 40))[0] % 5 < 2).astype("u1") * 255)
    summary = pipeline.restore(
        pipeline.RestoreConfig(input=tmp_path / "scans", output=tmp_path / "out", kernel=tmp_path / "kernel.npy")
    )
    inner = np.s_[:88, :88]
    assert (
        psnr(read(tmp_path / "out/images/blurred.png.png")[inner], CLEAN[inner])
        > psnr(blurred[inner], CLEAN[inner]) + 3
    )
    assert [details(tmp_path / "out", name)["flags"] for name in ("blurred.png", "stripes.png")] == [[], ["poor_fit"]]
    assert summary.flagged == 1
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("Flagged") < page.index("stripes.png") < page.index("blurred.png")


def test_upscaling_with_samples_writes_a_spread_map_beside_the_image(tmp_path):
    save(tmp_path / "small.png", CLEAN[:24, :32], dpi=(100, 100))
    settings = ["operator.kind=downsample", "noise.sigma=0.02", "samples=2", "solver.steps=2", "format=jpeg"]
    assert main(["restore", f"input={tmp_path}/small.png", f"output={tmp_path}/out", *settings]) == 0
    image, spread = Image.open(tmp_path / "out/images/small.png.jpg"), details(tmp_path / "out", "small.png")["spread"]
    assert (image.format, image.size, image.info["dpi"]) == ("JPEG", (64, 48), (200, 200))
    assert spread["path"] == "images/small.png.spread.png"
    assert read(tmp_path / "out" / spread["path"]).shape == (48, 64)
    assert 0 < spread["max"] < 0.5


def test_a_file_that_is_removed_fails_alone_but_storage_that_is_gone_ends_the_job(tmp_path):
    save(tmp_path / "a.png", CLEAN[:4, :4])
    originals = FolderReader(Location.parse(str(tmp_path), "input"), None)
    with pytest.raises(pipeline.BadRow, match="removed while the job ran"):
        decode(originals.read(ImageFile("b.png"))[0])
    (tmp_path / "a.png").unlink()
    with pytest.raises(FileNotFoundError):
        originals.read(ImageFile("b.png"))


def test_a_link_to_a_missing_scan_is_a_failed_row(tmp_path):
    save(tmp_path / "a.png", CLEAN[:8, :8])
    (tmp_path / "b.png").symlink_to(tmp_path / "never-fetched")
    summary = pipeline.restore(pipeline.RestoreConfig(input=tmp_path, output=tmp_path / "out"))
    assert [(name, "link to a file that does not exist" in cause) for name, cause in summary.failures] == [
        ("b.png", True)
    ]


def test_a_prior_of_whole_images_says_that_it_suits_no_other_size(tmp_path, prior_folder, capsys):
    save(tmp_path / "a.png", NOISY)
    assert main(["restore", f"input={tmp_path}/a.png", f"output={tmp_path}/out", f"model={prior_folder}"]) == 0
    assert "only knows whole images of 16×16" in capsys.readouterr().err
    assert "other_size_than_prior" in details(tmp_path / "out", "a.png")["flags"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("format=tensor", "format=tensor is for measurements"),
        ("operator.kind=blur", "needs a kernel. Set operator.sigma, or kernel=FILE"),
        ("operator.kind=mask", "needs a mask. Set masks=FOLDER"),
        ("masks=elsewhere", "That of a.png would be"),
        ("masks=absent", "does not exist"),
        ("model=builtin:faces", "Those that are built in are builtin:photo, builtin:photo@1"),
        ("output=taken", "already holds images, which is not ours"),
        ("output=link", "lies inside output"),
        ("input=words", "holds no images and no Parquet"),
        ("input=rows masks=elsewhere", "masks is for an archive"),
        ("input=rows format=jpeg", "format=jpeg is for an archive"),
    ],
)
def test_what_would_fail_every_file_is_refused_before_anything_is_written(
    tmp_path, monkeypatch, capsys, settings, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("scans/a.png", "elsewhere/b.png", "taken/images/a.png.png"):
        save(tmp_path / name, CLEAN[:4, :4])
    (tmp_path / "link").symlink_to("scans")
    (tmp_path / "words").mkdir(), (tmp_path / "words/a.txt").write_text("words")
    write_rows(tmp_path / "rows/a.parquet", [noisy_row("a")])
    before = snapshot(tmp_path)
    assert main(["restore", "input=scans", "output=out", *settings.split()]) == 2
    assert message in capsys.readouterr().err
    assert snapshot(tmp_path) == before
