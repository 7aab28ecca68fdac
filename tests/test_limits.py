"""Hostile and mistaken inputs, all given to one child process whose memory is capped.

A case writes its input, and returns what the child is to do with it. A command must be refused before it starts Ray.
What only a worker sees goes through the functions that a worker calls.
"""

import contextlib
import io
import json
import os
import pickle
import re
import resource
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.networks.models import UNET, edit_json
from tests.support import NOISE, ROOT, crop, png, small_prior, write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the cap does not count mapped memory")

CAP = 2 * 2**30
HUGE = 10**12
DEEP = "[" * 30_000 + "]" * 30_000
IMAGE = png(crop(0))
ONE_DICTIONARY = {"dictionary_pagesize_limit": 2**27, "write_statistics": False}


def hollow(file, size=HUGE // 10, head=b""):
    """Large, but taking no room on disk."""
    with file.open("wb") as stream:
        stream.write(head)
        stream.truncate(size)
    return file


def config(folder, text):
    (folder / "job.yaml").write_text(text)
    return "command", "train", folder / "job.yaml"


def aliases(levels):
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


def export(model):
    return "command", "export", f"model={model}", f"output={model}-out"


def prior(folder, **card):
    small_prior().save(folder)
    edit_json(folder / "prior.json", **card)
    return export(folder)


def prior_with(folder, name, content):
    call = prior(folder)
    hollow(folder / name) if content is None else (folder / name).write_bytes(content)
    return call


def safetensors_header(**tensor):
    header = json.dumps({"w": {"dtype": "F32", **tensor}}).encode()
    return struct.pack("<Q", len(header)) + header


def diffusers(folder, scheduler=None, **changes):
    (folder / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel", **UNET, **changes}))
    (folder / "scheduler_config.json").write_text(json.dumps({"_class_name": "DDPMScheduler", **(scheduler or {})}))
    return export(folder)


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def payload(folder):
    return {"weight": Call(os.mkdir, str(folder.parent / "payload-ran"))}


def saved(value, **options):
    torch.save(value, content := io.BytesIO(), **options)
    return content.getvalue()


def state_dict(folder, content):
    (folder / "model.pt").write_bytes(content)
    return export(folder / "model.pt")


def deflated(content):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def row(folder, operator=None, **cells):
    operator = json.dumps(operator) if isinstance(operator, dict) else operator
    sound = {"id": "a", "y": [0.5] * 4, "y_shape": [1, 2, 2], "noise": NOISE, "operator": operator}
    return "rows", write_rows(folder / "a.parquet", [sound | cells])


def degrade(source):
    return "command", "degrade", f"input={source}", f"output={source}-out"


def table(folder, columns, metadata=None, **options):
    pq.write_table(pa.table(columns, metadata=metadata), folder / "a.parquet", store_schema=bool(metadata), **options)
    return folder


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [value])


def long_cell(values):
    return pa.ListArray.from_arrays([0, values], pa.nulls(values))


def damaged_table(folder, place):
    file = table(folder, {"image": [IMAGE]}) / "a.parquet"
    content = bytearray(file.read_bytes())
    start = 4 if place == "page" else len(content) - 8 - struct.unpack("<I", content[-8:-4])[0]
    content[start : start + 8] = b"\xff" * 8
    file.write_bytes(content)
    return folder


def classes(folder, metadata):
    return "classes", table(folder, {"image": [IMAGE], "label": [0]}, {"huggingface": metadata})


def image_path(folder, path):
    (folder / "private.png").write_bytes(IMAGE)
    return "images", write_rows(folder / "set" / "a.parquet", [{"image": {"bytes": None, "path": path}}])


def image(folder, content):
    (folder / "a.png").write_bytes(content)
    return "images", folder


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + IMAGE[24:29]
    return IMAGE[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + IMAGE[33:]


def array(folder, shape, descr="<f4", body=b""):
    with (folder / "kernel.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"shape": shape, "fortran_order": False, "descr": descr})
        file.write(body)
    return "array", folder / "kernel.npy"


def tar(folder, name="a.png", size=0, kind=tarfile.REGTYPE, times=1, length=None):
    """Headers as they are given, and then zeros up to the length."""
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    head = info.tobuf(tarfile.GNU_FORMAT) * times
    return hollow(folder / "a.tar", length or len(head) + 1024, head)


REFUSED = {
    "YAML alias bomb": (lambda f: config(f, aliases(60)), "more than 10,000 values"),
    "YAML aliases of long text": (
        lambda f: config(f, f"name: &a {'x' * 60_000}\nseed: [{'*a,' * 9000}]"),
        "more than 1,000,000 characters",
    ),
    "YAML that holds itself": (lambda f: config(f, "a: &a [*a]"), "more than 32 levels"),
    "deep YAML": (lambda f: config(f, f"a: {DEEP}"), "more than 32 levels"),
    "deep argument": (lambda f: ("command", "train", f"sde={DEEP}"), "more than 32 levels"),
    "giant config": (lambda f: ("command", "train", hollow(f / "job.yaml")), "larger than 100,000 bytes"),
    "YAML that calls Python": (
        lambda f: config(f, f"name: !!python/object/apply:os.mkdir ['{f.parent}/payload-ran']"),
        "os.mkdir is not supported",
    ),
    "giant size": (lambda f: prior(f, size=[10**6, 10**6]), r"size\[0\] is 1000000.*4096"),
    "giant channels": (lambda f: prior(f, channels=10**6), "limit is 67,108,864 values"),
    "giant network": (
        lambda f: prior(f, network={"kind": "unet", "widths": [10**6], "blocks": 1}),
        "parameters, and the limit is 2,147,483,648",
    ),
    "large network with small weights": (
        lambda f: prior(f, network={"kind": "unet", "widths": [4096], "blocks": 1}),
        "weights do not fit",
    ),
    "giant spectrum": (lambda f: prior(f, data={"spectrum": [[1] * 32] * 7000}), "7,000 components"),
    "giant chain": (lambda f: prior(f, sde={"kind": "ddpm", "timesteps": HUGE}), "timesteps is 1000000000000"),
    "deep card": (lambda f: prior_with(f, "prior.json", DEEP.encode()), "more than 32 levels"),
    "card just shallow enough for Python": (
        lambda f: prior(f, extra=json.loads('{"a":' * 600 + "1" + "}" * 600)),
        "more than 32 levels",
    ),
    "card of a million faults": (lambda f: prior(f, classes=[0] * 10**6), "limit of 250,000 values"),
    "giant card": (lambda f: prior_with(f, "prior.json", None), "limit is 8,388,608"),
    "giant weights": (lambda f: prior_with(f, "weights.safetensors", None), "limit is 17,179,869,184"),
    "giant safetensors header": (
        lambda f: prior_with(f, "weights.safetensors", struct.pack("<Q", HUGE) + b"{}"),
        "header claims 1,000,000,000,000 bytes",
    ),
    "giant safetensors tensor": (
        lambda f: prior_with(f, "weights.safetensors", safetensors_header(shape=[HUGE], data_offsets=[0, 4 * HUGE])),
        "truncated or damaged",
    ),
    "giant empty safetensors tensor": (
        lambda f: prior_with(f, "weights.safetensors", safetensors_header(shape=[0, 2**63], data_offsets=[0, 0])),
        "truncated or damaged",
    ),
    "pickle as safetensors": (lambda f: prior_with(f, "weights.safetensors", pickle.dumps(payload(f))), "is a pickle"),
    "torch file as safetensors": (lambda f: prior_with(f, "weights.safetensors", saved(payload(f))), "is a pickle"),
    "pickle with code": (lambda f: state_dict(f, pickle.dumps(payload(f))), "more than plain weights"),
    "torch file with code": (lambda f: state_dict(f, saved(payload(f))), r"it calls posix\.mkdir"),
    "old torch file that allocates": (
        lambda f: state_dict(f, saved({"w": Call(bytearray, 10**10)}, _use_new_zipfile_serialization=False)),
        r"it calls \w+\.bytearray",
    ),
    "weight of stride 0": (lambda f: state_dict(f, saved({"w": torch.ones(1).expand(HUGE)})), "expand to 4,000,000,"),
    "zip bomb": (lambda f: state_dict(f, deflated(saved({"w": torch.zeros(10**6)[:1]}))), "limit is 4 times"),
    "giant diffusers size": (lambda f: diffusers(f, sample_size=10**6), "is 1000000.*4096"),
    "giant diffusers width": (lambda f: diffusers(f, block_out_channels=[2**20] * 2), "limit is 2,147,483,648"),
    "giant diffusers depth": (lambda f: diffusers(f, layers_per_block=HUGE), "must be 1 to 32"),
    "giant diffusers stride": (
        lambda f: diffusers(
            f, block_out_channels=[8] * 40, down_block_types=["DownBlock2D"] * 40, up_block_types=["UpBlock2D"] * 40
        ),
        "40 levels, and the limit is 10",
    ),
    "giant diffusers chain": (lambda f: diffusers(f, {"num_train_timesteps": HUGE}), "must be 2 to 100,000"),
    "cell that expands": (
        lambda f: degrade(table(f, {"image": [IMAGE], "label": long_cell(2**28 + 1)})),
        r"a\.parquet has rows that expand to",
    ),
    "id that repeats": (
        lambda f: degrade(table(f, {"image": repeated(IMAGE, 10**4), "id": repeated("x" * 10**6, 10**4)})),
        '"x{200}" is duplicated',
    ),
    "damaged Parquet footer": (lambda f: degrade(damaged_table(f, "footer")), "is not Parquet"),
    "damaged Parquet page": (lambda f: ("images", damaged_table(f, "page")), "is not Parquet"),
    "id that is not UTF-8": (
        lambda f: degrade(table(f, {"image": [IMAGE], "id": pa.array([b"\xff"]).view(pa.string())})),
        "is not Parquet.*UTF8",
    ),
    "metadata that is not JSON": (lambda f: classes(f, "{"), "huggingface metadata cannot be read"),
    "deep metadata": (lambda f: classes(f, DEEP), "more than 32 levels"),
    "class names that are no list": (
        lambda f: classes(f, json.dumps({"info": {"features": {"label": {"names": 3}}}})),
        "class names 3, not a list",
    ),
    "member that climbs": (lambda f: degrade(tar(f, "a/../../x.png")), r"'a/\.\./\.\./x\.png' climbs out"),
    "absolute member": (lambda f: degrade(tar(f, f"{f.parent}/payload-ran")), "climbs out"),
    "member longer than its tar": (lambda f: degrade(tar(f, size=HUGE)), r"ends inside 'a\.png'"),
    "member of negative size": (lambda f: degrade(tar(f, size=-512)), "is not a tar"),
    "giant member name": (
        lambda f: degrade(tar(f, size=10**10, kind=tarfile.GNUTYPE_LONGNAME, length=2 * 10**10)),
        "limit of 65,536 bytes",
    ),
    "endless headers": (lambda f: degrade(tar(f, kind=tarfile.XHDTYPE, times=2000)), "limit of 65,536 bytes"),
    "tar that ends in zeros": (lambda f: degrade(tar(f, length=HUGE // 10)), "unfinished downloads"),
}

FAILED = {
    "giant y_shape": (lambda f: row(f, y_shape=[1, 10**6, 10**6]), "1,000,000,000,000 values, and the limit"),
    "giant x_shape": (lambda f: row(f, x_shape=[1, 10**6, 10**6]), "1,000,000,000,000 values, and the limit"),
    "long shape": (lambda f: row(f, y_shape=[1] * 10**5), "y_shape holds .* bytes, and the limit"),
    "unknown of many channels": (lambda f: row(f, x_shape=[2**18, 32, 32]), "values, and the limit is 67,108,864"),
    "thin unknown": (lambda f: row(f, x_shape=[3, 1, 2**24]), "on a side, and the limit is 65,536"),
    "giant blur": (lambda f: row(f, {"kind": "blur", "sigma": 1, "size": HUGE + 1}), r"operator\.size is"),
    "blur that pads many channels": (
        lambda f: row(f, {"kind": "blur", "sigma": 128}, x_shape=[4096, 5, 5]),
        r"blur would pad the image to \[4096, 1029, 1029\]",
    ),
    "oversampling of a large unknown": (
        lambda f: row(f, {"kind": "fourier_magnitude", "oversampling": 4}, x_shape=[1, 4096, 4096]),
        "limit is 134,217,728 values",
    ),
    "chain that multiplies the unknown": (
        lambda f: row(f, {"kind": "chain", "operators": [{"kind": "downsample", "factor": 64}] * 8}),
        "pixels, and the limit is 16,777,216",
    ),
    "deep operator": (lambda f: row(f, DEEP), "more than 32 levels"),
    "noise just shallow enough for Python": (
        lambda f: row(f, noise='{"sigma":1,"a":' * 900 + "1" + "}" * 900),
        "more than 32 levels",
    ),
    "long operator": (lambda f: row(f, " " * 10**6), "limit is 65,536"),
    "id that climbs": (lambda f: row(f, id="a/../../x"), "id climbs out"),
    "truth that climbs": (lambda f: row(f, truth={"bytes": None, "path": "../x.png"}), "leaves the Parquet file's"),
    "path that climbs": (lambda f: image_path(f, "../private.png"), "leaves the Parquet file's folder"),
    "absolute path": (lambda f: image_path(f, f"{f}/private.png"), "leaves the Parquet file's folder"),
    "path that is a number": (lambda f: image_path(f, 7), "its path 7"),
    "path with NUL": (lambda f: image_path(f, "a\0.png"), "names no file"),
    "long path": (lambda f: image_path(f, "a" * 300), "names no file"),
    "image that repeats": (
        lambda f: ("images", table(f, {"image": repeated(bytes(2**26), 64)}, compression="zstd", **ONE_DICTIONARY)),
        "not an image",
    ),
    "giant image file": (lambda f: ("images", hollow(f / "a.png", head=IMAGE)), "past the limit of 4,294,967,296"),
    "giant member": (
        lambda f: ("images", tar(f, size=2**34, length=2**34 + 2048)),
        "past the limit of 4,294,967,296",
    ),
    "giant PNG": (lambda f: image(f, png_header(10**6, 10**6)), "limit of 150,000,000 pixels"),
    "giant PNM": (lambda f: image(f, b"P6 1000000 1000000 65535\n"), "limit of 150,000,000 pixels"),
    "giant GIF": (
        lambda f: image(f, b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\x08\0;"),
        "limit of 150,",
    ),
    "giant kernel": (lambda f: array(f, (10**6, 10**6)), "limit is 1 to 16,777,216 values"),
    "kernel of giant items": (lambda f: array(f, (100,), "|V1000000000"), "Save real numbers"),
    "pickle as kernel": (lambda f: array(f, (1,), "|O", pickle.dumps(payload(f))), "Save real numbers"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def outcomes(folder):
    """How each case ended, and what it said."""
    calls = {"over the cap": ["allocate", CAP]}
    for index, (name, (make, _)) in enumerate((REFUSED | FAILED).items()):
        (folder / str(index)).mkdir()
        calls[name] = make(folder / str(index))
    # Thread pools and Arrow's own allocator reserve memory by the core, which would count against the cap.
    lean = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    child = subprocess.run(
        [sys.executable, "-m", "tests.test_limits"],
        input=json.dumps(calls, default=str),
        cwd=ROOT,
        env=os.environ | lean,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert child.returncode == 0, child.stdout[-300:] + child.stderr
    return dict(map(json.loads, child.stdout.splitlines()))


@pytest.mark.parametrize("name", REFUSED | FAILED)
def test_the_input_is_turned_away_with_its_cause(outcomes, name):
    ending, message = outcomes[name]
    assert ending == ("Refused" if name in REFUSED else "BadRow"), message
    assert re.search((REFUSED | FAILED)[name][1], message), message
    assert len(message) < 1000


def test_the_cap_holds(outcomes):
    assert outcomes["over the cap"][0] == "MemoryError"


@pytest.mark.usefixtures("outcomes")
def test_no_payload_ran_though_unpickling_would_run_it(folder):
    assert not (folder / "payload-ran").exists()
    pickle.loads(pickle.dumps(payload(folder / "any")))
    (folder / "payload-ran").rmdir()


def attempt(action, target, *arguments):
    from pipeline.cli import main
    from pipeline.data.datasets.image_columns import class_names
    from pipeline.data.datasets.measurements import find_measurements, read_measurements
    from pipeline.data.datasets.sources import find_images, read_chunk
    from pipeline.data.images.codec import decode, read_array
    from pipeline.data.storage.listing import list_input
    from pipeline.data.storage.location import Location
    from pipeline.inference.tasks.problems import build_problem, tensor_columns

    source = Location.parse(str(target), "input")
    match action:
        case "allocate":
            bytearray(target)
        case "command":
            with contextlib.redirect_stderr(said := io.StringIO()), contextlib.redirect_stdout(said):
                code = main([target, *arguments])
            return "Refused" if code == 2 else f"exit code {code}", said.getvalue()
        case "rows":
            found = find_measurements(list_input(source), tensor_columns(), None)
            for each in read_measurements(found.layout, found.shards[0][0]):
                each.true_image(build_problem(each, None, None).x_shape)
        case "images":
            images = find_images(source)
            for entry in read_chunk(images.root, images.chunks[0]):
                decode(entry.content)
        case "classes":
            images = find_images(source)
            class_names(images.root / images.chunks[0].name)
        case "array":
            read_array(source)
    return "accepted", ""


def run_capped(calls):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    import pipeline.runtime  # noqa: F401, I001
    import ray

    ray.init = lambda *_, **__: sys.exit("a command got as far as starting Ray")
    for name, call in calls.items():
        try:
            outcome = attempt(*call)
        except Exception as error:
            outcome = type(error).__name__, str(error)
        print(json.dumps([name, outcome]), flush=True)


if __name__ == "__main__":
    run_capped(json.load(sys.stdin))
