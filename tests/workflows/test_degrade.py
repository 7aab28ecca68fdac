import io
import json

import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy import ndimage

from pipeline.cli import main
from tests.support import crop, png

pytestmark = pytest.mark.usefixtures("inline")


def tensor(row, name):
    return np.reshape(row[name], row[f"{name}_shape"])


def test_a_folder_of_all_modes_is_measured_and_broken_files_are_named(tmp_path, capsys):
    folder = tmp_path / "in"
    (folder / ".cache").mkdir(parents=True)
    colour = Image.new("RGB", (64, 48), (255, 102, 51))
    for name, image in {
        "grey.png": Image.new("L", (64, 48), 102),
        "palette.gif": colour.quantize(),
        "rgba.PNG": colour.convert("RGBA"),
        "cmyk.tif": colour.convert("CMYK"),
    }.items():
        image.save(folder / name)
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(np.full((48, 64, 3), [65535, 26214, 13107], np.uint16)))
    jpeg = io.BytesIO()
    Image.open(io.BytesIO(png(crop(0, 64, 64)))).save(jpeg, "JPEG")
    (folder / "half.jpg").write_bytes(jpeg.getvalue()[: jpeg.tell() // 2])
    for name in ("empty.png", "notes.txt", "_SUCCESS", ".cache/hidden.png"):
        (folder / name).touch()

    # The output lies inside the input, and a second run must not read it.
    arguments = ["degrade", f"input={folder}", f"output={folder}/out", "noise.sigma=0.05"]
    assert main(arguments) == 3
    said = capsys.readouterr().out
    assert "half.jpg" in said
    assert "empty.png" in said
    first = pq.read_table(folder / "out")
    (folder / "grey.png").write_bytes(b"damaged since")
    assert main([*arguments, "max_failed_rows=3"]) == 0
    assert pq.read_table(folder / "out").to_pylist() == [row for row in first.to_pylist() if row["id"] != "grey.png"]

    rows = {row["id"]: tensor(row, "y") for row in first.to_pylist()}
    assert rows.keys() == {"grey.png", "palette.gif", "rgba.PNG", "cmyk.tif", "deep.png"}
    for name, y in rows.items():
        assert y.mean(axis=(1, 2)) == pytest.approx([0.4] if name == "grey.png" else [1, 0.4, 0.2], abs=0.005), name
        assert y.std(axis=(1, 2)) == pytest.approx(0.05, rel=0.05), name
    assert not np.allclose(rows["cmyk.tif"], rows["rgba.PNG"], atol=0.01)


def test_a_given_kernel_and_mask_are_applied_and_stored(tmp_path):
    x, kernel, damage = crop(1, 12, 20), np.array([[0, 0, 0], [0, 0.25, 0.75], [0, 0, 0]]), np.tri(12, 20)
    (tmp_path / "a.png").write_bytes(png(x))
    (tmp_path / "mask.png").write_bytes(png(damage[None]))
    np.save(tmp_path / "kernel.npy", kernel)
    given = [f"kernel={tmp_path}/kernel.npy", f"mask={tmp_path}/mask.png"]
    assert main(["degrade", f"input={tmp_path}/a.png", f"output={tmp_path}/out", "noise.sigma=0", *given]) == 0
    (row,) = pq.read_table(tmp_path / "out").to_pylist()
    np.testing.assert_allclose(
        tensor(row, "y"), ndimage.convolve(x, kernel[None], mode="mirror") * (1 - damage), atol=1e-5
    )
    np.testing.assert_array_equal(tensor(row, "mask"), damage == 0)
    assert [each["kind"] for each in json.loads(row["operator"])["operators"]] == ["blur", "mask"]
    assert row["truth"]["bytes"] == png(x)
