import gzip
import io
import shutil
import subprocess
import tarfile
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import pipeline
from pipeline.data.datasets import webdataset as tars
from pipeline.data.datasets.sources import find_images, read_chunk
from pipeline.data.images.codec import decode
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused
from tests.support import crop, png, write_rows

IMAGES = [png(crop(index)) for index in range(12)]


def write_tar(file, members, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w", **options) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file


def labelled(indices):
    return {
        name: content
        for index in indices
        for name, content in {f"{index:02}.cls": b"%d\n" % (index % 2), f"{index:02}.png": IMAGES[index]}.items()
    }


def find(path):
    return find_images(Location.parse(str(path), "input"))


def entries(source):
    return [entry[1:] for chunk in source.chunks for entry in read_chunk(source.root, chunk)]


@pytest.mark.parametrize("layout", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_samples_are_grouped_by_key_whatever_their_order_names_and_company(tmp_path, layout):
    long = "ü" * 120
    members = {
        "./v1.2/a.json": b"{}",
        "./v1.2/a.mask.png": IMAGES[5],
        "./v1.2/._a.JPG": b"resource fork",
        "./v1.2/a.JPG": IMAGES[0],
        "./v1.2/a.cls": b"7",
        "v1.2/b.cls": b"tabby cat\n",
        "v1.2/b.png": IMAGES[1],
        "no-image.cls": b"1",
        f"{long}.png": IMAGES[2],
        "caf\udce9.png": IMAGES[3],
    }
    source = find(write_tar(tmp_path / "s.tar", members, format=layout))
    assert entries(source) == [
        ("s.tar/v1.2/a.JPG", IMAGES[0], 7),
        ("s.tar/v1.2/b.png", IMAGES[1], "tabby cat"),
        (f"s.tar/{long}.png", IMAGES[2], None),
        ("s.tar/caf\\xe9.png", IMAGES[3], None),
    ]
    assert "left out (1)" in source.notes[0]
    assert [file.name for file in tmp_path.iterdir()] == ["s.tar"]


@pytest.mark.parametrize(("setting", "value", "rows"), [("RUN_SAMPLES", 5, [5, 5, 2]), ("RUN_BYTES", 1, [1] * 12)])
def test_a_piece_is_bounded_and_reads_without_what_comes_before_it(tmp_path, monkeypatch, setting, value, rows):
    monkeypatch.setattr(tars, setting, value)
    file = write_tar(tmp_path / "s.tar", labelled(range(12)))
    source = find(file)
    assert [chunk.rows for chunk in source.chunks] == rows
    expected = [(f"s.tar/{index:02}.png", IMAGES[index], index % 2) for index in range(12)]
    assert entries(source) == expected
    assert entries(source.first(7)) == expected[:7]
    with file.open("r+b") as stream:
        stream.write(b"x" * source.chunks[-1].offset)
    assert entries(replace(source, chunks=source.chunks[-1:])) == expected[-rows[-1] :]


def test_shards_are_read_through_any_filesystem_and_equal_keys_in_two_keep_their_own_ids(tmp_path):
    for name in ("a.tar", "more/a.tar"):
        write_tar(tmp_path / "bucket" / name, labelled([0]))
    write_rows(tmp_path / "bucket" / "a.parquet", [{"caption": "beside its shard"}])
    source = find_images(Location(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "bucket", "s3"))
    assert entries(source) == [("a.tar/00.png", IMAGES[0], 0), ("more/a.tar/00.png", IMAGES[0], 0)]
    assert source.notes == []


def test_archives_joined_with_cat_are_read_to_the_end(tmp_path):
    parts = [write_tar(tmp_path / "s.tar", labelled([index])).read_bytes() for index in range(2)]
    (tmp_path / "s.tar").write_bytes(b"".join(parts))
    assert [content for _, content, _ in entries(find(tmp_path))] == IMAGES[:2]


def test_a_shard_is_refused_wherever_it_is_cut_or_a_header_is_damaged(tmp_path):
    file = write_tar(tmp_path / "s.tar", labelled(range(2)))
    whole = file.read_bytes()
    with tarfile.open(file) as tar:
        headers, end = [each.offset for each in tar], tar.offset
    damaged = [whole[:start] + b"?" + whole[start + 1 :] for start in headers]
    for content in [whole[:length] for length in range(0, end + 512, 128)] + damaged:
        file.write_bytes(content)
        with pytest.raises(Refused, match=r"s\.tar is truncated or is not a tar"):
            find(tmp_path)


def test_members_of_one_sample_that_lie_apart_are_refused_and_not_left_unlabelled(tmp_path):
    write_tar(tmp_path / "s.tar", {"a.png": IMAGES[0], "b.png": IMAGES[1], "a.cls": b"0"})
    with pytest.raises(Refused, match=r"'a\.cls' lies apart.*--sort=name"):
        find(tmp_path)


@pytest.mark.parametrize("name", ["s.tar.gz", "s.tgz", "s.tar"])
def test_a_compressed_shard_is_refused_with_the_remedy(tmp_path, name):
    plain = write_tar(tmp_path / name, labelled([0]))
    plain.write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(Refused, match=f"{name} is compressed.*gunzip"):
        find(tmp_path)


def test_an_archive_beside_loose_images_is_pointed_out(tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGES[0])
    (tmp_path / "backup.tgz").write_bytes(gzip.compress(b""))
    assert (entries(find(tmp_path)), "backup.tgz" in find(tmp_path).notes[0]) == ([("a.png", IMAGES[0], None)], True)
    write_tar(tmp_path / "s.tar", labelled([1]))
    assert entries(find(tmp_path)) == [("s.tar/01.png", IMAGES[1], 1)]
    assert "1 loose image" in find(tmp_path).notes[0]


@pytest.mark.parametrize("layout", ["gnu", "posix"])
def test_links_and_sparse_members_of_gnu_tar_fail_by_name_and_their_neighbours_are_read(tmp_path, layout):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    folder = tmp_path / "files"
    folder.mkdir()
    for name in ("a.png", "e.png", "z.png"):
        (folder / name).write_bytes(IMAGES[0])
    (folder / "b.png").hardlink_to(folder / "a.png")
    (folder / "c.png").symlink_to(folder / "a.png")
    with (folder / "d.png").open("wb") as file:
        file.truncate(2**24)
    (folder / "e.cls").write_bytes(b"1" * 2000)
    options = ["--sparse", "--sort=name", f"--format={layout}"]
    subprocess.run(["tar", *options, "-cf", tmp_path / "s.tar", "-C", folder, "."], check=True)
    found = {name.removeprefix("s.tar/"): content for name, content, _ in entries(find(tmp_path / "s.tar"))}
    assert found["a.png"] == found["z.png"] == IMAGES[0]
    for name, cause in {"b.png": "a link", "c.png": "a link", "d.png": "sparse", "e.png": ".cls is past"}.items():
        with pytest.raises(BadRow, match=cause):
            decode(found[name])


@pytest.mark.slow
@pytest.mark.usefixtures("cluster", "inline")
def test_shards_are_trained_on_evaluated_and_degraded(tmp_path):
    shards = tmp_path / "shards"
    write_tar(shards / "0.tar", labelled(range(6)))
    with tarfile.open(write_tar(shards / "1.tar", labelled(range(6, 12))), "a") as tar:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "06.png"
        tar.addfile(link)
    common = {"input": shards, "workers": 1}
    small = {"network": {"preset": "tiny"}, "steps": 2, "batch_size": 8, "previews": False}
    trained = pipeline.train(pipeline.TrainConfig(**common, **small, name="from-tars", conditional=True))
    pipeline.export(pipeline.ExportConfig(model=trained.model, output=tmp_path / "prior"))
    assert pipeline.load_prior(tmp_path / "prior").card.classes == ("0", "1")
    scored = pipeline.evaluate(pipeline.EvaluateConfig(**common, model=trained.model, output=tmp_path / "scores"))
    degraded = pipeline.degrade(pipeline.DegradeConfig(**common, output=tmp_path / "measured"))
    assert scored.ok == 12
    for summary in (trained, scored, degraded):
        ((name, cause),) = summary.failures
        assert (name, "a link" in cause) == ("1.tar/link.png", True)
    truths = {row["id"]: row["truth"]["bytes"] for row in pq.read_table(tmp_path / "measured").to_pylist()}
    assert truths == {f"{index // 6}.tar/{index:02}.png": IMAGES[index] for index in range(12)}
