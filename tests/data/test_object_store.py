"""Names, listings and reading on SeaweedFS's S3."""

import os
import threading
import time
from itertools import pairwise

import pytest
from pyarrow.fs import FileSelector

import pipeline
from pipeline.data.datasets.sources import find_images, read_chunk, read_chunks
from pipeline.data.storage import listing as storage
from pipeline.data.storage.lease import leased
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import CONCURRENT_REQUESTS, Location
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused
from tests.servers import servers
from tests.support import crop, png

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _s3():
    if not os.environ.get("SCOREPIPE_TEST_SERVERS"):
        pytest.skip("SCOREPIPE_TEST_SERVERS does not name a folder with weed")
    with servers() as here, pytest.MonkeyPatch.context() as patch:
        for name, value in here.start_s3().items():
            patch.setenv(name, value)
        yield


def s3(path):
    return Location.parse(f"s3://scorepipe/{path}", "input")


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        *((name, name) for name in ("batch#2", "box 7", "été/写真", "100%", "a+b&c=d;[1]", "50%off")),
        ("old%20style", "old style"),
        ("what%3F?region=us-east-1", "what?"),
    ],
)
def test_a_key_is_the_one_that_was_typed(typed, key):
    (s3(f"names/{typed}") / "a b#é.png").write(png(crop(0)))
    stored = s3("").filesystem.get_file_info(FileSelector("scorepipe/names", recursive=True))
    assert f"scorepipe/names/{key}/a b#é.png" in [each.path for each in stored]
    source = find_images(s3(f"names/{typed}"))
    assert [entry.id for entries in read_chunks(source.root, source.chunks) for entry in entries] == ["a b#é.png"]


@pytest.mark.parametrize(
    "uri", ["s3://scorepipe/what?", "s3://scorepipe/a?.png", "s3://scorepipe#2", "s3://scorepipe/20%above"]
)
def test_a_uri_that_may_mean_two_things_is_refused(uri):
    with pytest.raises(Refused, match=r"write (# as %23|%3F|%25)"):
        Location.parse(uri, "input")


def test_a_pattern_lists_only_the_folders_that_may_match(monkeypatch):
    for name in ("train-0/a/b.png", "train-1.png", "test/a.png", "trains/a.png"):
        s3(f"patterns/{name}").write(b"x")
    listed, files_below = [], storage.files_below
    monkeypatch.setattr(storage, "files_below", lambda root, _: listed.append(root.name) or files_below(root))
    assert list_input(s3("patterns/train-*")).names == ["train-0/a/b.png", "train-1.png"]
    assert listed == ["train-0"]


def test_files_that_are_fetched_ahead_come_in_order_and_as_they_are_read_alone(monkeypatch):
    files = {f"class {index % 3}/{index}": png(crop(index, 8 + index % 9)) for index in range(150)}
    root = s3("loose")
    list(prefetched(root, lambda name: (root / name).write(files.get(name, b"text")), [*files, "notes.txt"]))
    monkeypatch.setattr("pipeline.data.datasets.sources.MAX_PREFETCHED_BYTES", sorted(map(len, files.values()))[75])
    source = find_images(root)
    entries = [entry for each in read_chunks(root, source.chunks) for entry in each]
    assert [(entry.id, entry.content) for entry in entries] == sorted(files.items())
    assert entries[:5] == [entry for chunk in source.chunks[:5] for entry in read_chunk(root, chunk)]


def test_requests_overlap_and_only_a_bounded_number_run_ahead():
    together, begun = threading.Barrier(CONCURRENT_REQUESTS), []

    def fetch(item):
        begun.append(item)
        return together.wait(30) if item < CONCURRENT_REQUESTS else item

    results = prefetched(s3("any"), fetch, range(10**6))
    next(results)
    results.close()
    assert CONCURRENT_REQUESTS <= len(begun) <= 2 * CONCURRENT_REQUESTS


def test_a_lease_writes_no_name_twice_in_a_second(monkeypatch):
    writes, write = [], Location.write
    monkeypatch.setattr(
        Location, "write", lambda file, content: writes.append((file, time.time())) or write(file, content)
    )
    with leased(s3("leased"), "output", print) as lease:
        while len(writes) < 4:
            lease.confirm()
    pulses = [at for file, at in writes if file.name.endswith(".pulse")]
    assert min(later - earlier for earlier, later in pairwise(pulses)) > 1


def test_a_listing_folder_by_folder_has_every_object_once():
    names = sorted(["top", "few/a/deep/file", *(f"many/{each}/inner/{each}.png" for each in range(20)), "many/beside"])
    list(prefetched(s3("tree"), lambda name: s3(f"tree/{name}").write(name.encode()), names))
    assert [(name, size) for name, (size, _) in list_input(s3("tree")).files()] == [(name, len(name)) for name in names]


def test_an_archive_is_trusted_verified_and_mended_in_a_bucket(inline):
    for index in range(3):
        s3(f"masters/box 1/{index}.png").write(png(crop(index)))
    places = {"input": "s3://scorepipe/masters", "output": "s3://scorepipe/delivery"}
    nightly = pipeline.RestoreConfig(**places, names="same", recheck=False)
    assert [pipeline.restore(nightly).skipped for _ in range(2)] == [0, 3]
    copy = s3("delivery/images/box 1/1.png")
    copy.write(changed := copy.read()[:-20] + b"x" + copy.read()[-19:])
    assert pipeline.verify(pipeline.VerifyConfig(**places)).problems == {"changed copy": 1}
    assert pipeline.restore(nightly).skipped == 2
    assert pipeline.verify(pipeline.VerifyConfig(**places)).exit_code == 0
    aside = list_input(s3("delivery/replaced"))
    assert [(aside.root / name).read() for name in aside.names] == [changed]
    assert f"{copy.sha256()}  images/box 1/1.png\n".encode() in s3("delivery/SHA256SUMS").read()
