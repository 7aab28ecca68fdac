"""The pictures of a report, read back from the results and the measurements."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.data.datasets.measurements import Measurement, MeasurementSet, look_up
from pipeline.data.images.codec import decode
from pipeline.data.results.std_map import spread_picture
from pipeline.data.results.store import RowStore
from pipeline.errors import BadRow
from pipeline.evaluation.findings import LABELS, WORST, ResultStats, Row
from pipeline.evaluation.report.render import Item, Section
from pipeline.inverse.intervals import covered


def _result(store: RowStore, row: Row) -> np.ndarray:
    cells = store.fetch(row["part"], row["id"], ["image", "x", "x_shape"])
    return decode(cells["image"]["bytes"]) if cells["image"] else np.reshape(np.float32(cells["x"]), cells["x_shape"])


def sample_sections(store: RowStore, findings: ResultStats) -> list[Section]:
    items = [Item(str(row["id"]), {"Sample": _result(store, row)}, {}) for row in findings.first]
    return [Section("Samples", f"The first {len(items):,} of {findings.ok:,}.", items)]


def _item(store: RowStore, row: Row, measurement: Measurement | None) -> Item:
    result = _result(store, row)
    pictures: dict[str, Any] = {"Measurement": None, "Result": result, "Truth": None}
    # A row of an earlier run may have left the input, or have changed.
    if measurement and not measurement.fault:
        y, mask = measurement.tensors["y"], measurement.tensors.get("mask")
        hidden = mask is not None and mask.shape == y.shape[-2:] and "mask" in row["group"]
        pictures["Measurement"] = np.nan_to_num(np.where(mask, y, 0) if hidden and mask is not None else y)
        with suppress(BadRow):
            pictures["Truth"] = measurement.true_image(result.shape)
    if spread := json.loads(store.fetch(row["part"], row["id"], ["details"])["details"]).get("spread"):
        pictures[f"Spread, 0 to {spread['max']:.2g}"] = spread_picture(spread)
    shown = {name: each for name, each in pictures.items() if each is not None}
    return Item(str(row["id"]), shown, values_of(row) | {"task": row["group"]})


def _bounds_item(store: RowStore, row: Row, shown: Item) -> Item:
    cells = store.fetch(row["part"], row["id"], ["lower", "upper", "lower_shape"])
    lower, upper = (np.reshape(np.float32(cells[name]), cells["lower_shape"]) for name in ("lower", "upper"))
    width = (upper - lower).mean(axis=0, keepdims=True)
    pictures = {
        "Lower bound": lower,
        "Upper bound": upper,
        f"Width, 0 to {width.max():.3g}": width / (width.max() or 1),
    }
    if (truth := shown.pictures.get("Truth")) is not None:
        pictures["Truth outside"] = 1 - covered(truth, lower, upper).mean(axis=0, keepdims=True)
    return Item(shown.id, pictures, values_of({name: row[name] for name in ("coverage", "interval_width")}))


def _bounds_section(store: RowStore, rows: list[Row], items: list[Item]) -> Section:
    bounded = [(row, item) for row, item in zip(rows, items, strict=True) if row["interval_width"] is not None]
    note = "They cover the stated share of all pixels, and not of each row or region. Misses are white."
    return Section("Bounds", note, [_bounds_item(store, row, item) for row, item in bounded[:WORST]])


def values_of(row: Row) -> dict[str, str]:
    return {
        label: f"{row[name]:.3g} {unit}".strip() for name, (label, unit) in LABELS.items() if row.get(name) is not None
    }


def flagged_section(findings: ResultStats, items: list[Item], sliders: bool = False) -> Section:
    shown = {item.id for item in items}
    rest = [row for row in findings.most_flagged if str(row["id"]) not in shown]
    some = (
        f" These are the worst {len(findings.most_flagged):,}." if findings.flagged > len(findings.most_flagged) else ""
    )
    note = f"{findings.flagged:,} of {findings.ok:,} do not fit their measurement, so the prior may have invented much."
    listed = [(str(row["id"]), f"residual {row['residual']:.3g}") for row in rest]
    return Section("Flagged", note + some, items, sliders, listed)


def restore_sections(store: RowStore, findings: ResultStats, measurements: MeasurementSet) -> list[Section]:
    lists = findings.most_flagged[:WORST], findings.first, findings.worst
    found = look_up(measurements, {row["id"] for rows in lists for row in rows})
    flagged, first, worst = ([_item(store, row, found.get(row["id"])) for row in rows] for rows in lists)
    order = "lowest PSNR" if "psnr" in findings.metrics else "highest residual. A good fit has about 1"
    return [
        flagged_section(findings, flagged),
        Section("Results", f"The first {len(first):,} of {findings.ok:,}, from each task in turn.", first),
        _bounds_section(store, findings.first, first),
        Section("Worst rows", f"Those with the {order}.", worst),
    ]
