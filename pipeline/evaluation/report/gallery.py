"""The pictures of a report, read back from the results and the measurements."""

import json
from collections.abc import Callable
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
from pipeline.units import UNIT, ValueRange

Plain = Callable[[Measurement, ValueRange], np.ndarray | None]
"""A row's plain reconstruction on [0, 1], for a prior of this range. None if y is a picture itself."""


def _details(store: RowStore, row: Row) -> dict[str, Any]:
    return json.loads(store.fetch(row["part"], row["id"], ["details"])["details"])


def _units(details: dict[str, Any]) -> ValueRange:
    return ValueRange(*details.get("range", UNIT))


def _window(units: ValueRange) -> dict[str, str]:
    return {} if units == UNIT else {"black to white": f"{units.low:.4g} to {units.high:.4g}"}


def _result(store: RowStore, row: Row, units: ValueRange) -> np.ndarray:
    """On [0, 1]."""
    cells = store.fetch(row["part"], row["id"], ["image", "x", "x_shape"])
    if cells["image"]:
        return decode(cells["image"]["bytes"])
    return units.to_unit(np.reshape(np.float32(cells["x"]), cells["x_shape"]))


def sample_sections(store: RowStore, findings: ResultStats) -> list[Section]:
    units = _units(_details(store, findings.first[0])) if findings.first else UNIT
    items = [Item(str(row["id"]), {"Sample": _result(store, row, units)}, {}) for row in findings.first]
    window = "".join(f" From {name}: {text}." for name, text in _window(units).items())
    return [Section("Samples", f"The first {len(items):,} of {findings.ok:,}.{window}", items)]


def _measured(y: np.ndarray, units: ValueRange) -> tuple[str, np.ndarray]:
    """A title and a picture. What is on another scale than the images, as a sinogram is, is shown on its own."""
    known = y[np.isfinite(y)]
    known = known if known.size else np.array(units)
    own = ValueRange(float(known.min()), float(known.max()))
    alike = 0.05 <= own.width / units.width <= 4 and -0.5 <= units.to_unit(np.median(known)) <= 1.5
    if alike or not own.width or (units == UNIT and -1 <= own.low <= own.high <= 2):
        return "Measurement", np.nan_to_num(units.to_unit(y))
    return f"Measurement, {own.low:.3g} to {own.high:.3g}", np.nan_to_num(own.to_unit(y))


def _item(store: RowStore, row: Row, measurement: Measurement | None, plain: Plain) -> Item:
    units = _units(details := _details(store, row))
    pictures = {"Result": (result := _result(store, row, units))}
    # A row of an earlier run may have left the input, or have changed.
    if measurement and not measurement.fault:
        y, mask = measurement.tensors["y"], measurement.tensors.get("mask")
        hidden = mask is not None and mask.shape == y.shape[-2:] and "mask" in row["group"]
        title, picture = _measured(np.where(mask, y, np.nan) if hidden and mask is not None else y, units)
        pictures = {title: picture, **pictures}
        with suppress(BadRow):
            if (without_prior := plain(measurement, units)) is not None:
                pictures = {title: picture, "Plain reconstruction": without_prior, **pictures}
        with suppress(BadRow):
            if (truth := measurement.true_image(result.shape, units)) is not None:
                pictures["Truth"] = units.to_unit(truth)
    if spread := details.get("spread"):
        pictures[f"Spread, 0 to {spread['max']:.{2 if spread['max'] < 10 else 4}g}"] = spread_picture(spread)
    return Item(str(row["id"]), pictures, values_of(row) | {"task": row["group"]} | _window(units))


def _bounds_item(store: RowStore, row: Row, shown: Item) -> Item:
    cells = store.fetch(row["part"], row["id"], ["lower", "upper", "lower_shape"])
    lower, upper = (np.reshape(np.float32(cells[name]), cells["lower_shape"]) for name in ("lower", "upper"))
    width = (upper - lower).mean(axis=0, keepdims=True)
    lower, upper = map(_units(_details(store, row)).to_unit, (lower, upper))
    pictures = {
        "Lower bound": lower,
        "Upper bound": upper,
        f"Width, 0 to {width.max():.4g}": width / (width.max() or 1),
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


def restore_sections(
    store: RowStore, findings: ResultStats, measurements: MeasurementSet, plain: Plain
) -> list[Section]:
    lists = findings.most_flagged[:WORST], findings.first, findings.worst
    found = look_up(measurements, {row["id"] for rows in lists for row in rows})
    flagged, first, worst = ([_item(store, row, found.get(row["id"]), plain) for row in rows] for rows in lists)
    order = "lowest PSNR" if "psnr" in findings.metrics else "highest residual. A good fit has about 1"
    return [
        flagged_section(findings, flagged),
        Section("Results", f"The first {len(first):,} of {findings.ok:,}, from each task in turn.", first),
        _bounds_section(store, findings.first, first),
        Section("Worst rows", f"Those with the {order}.", worst),
    ]
