"""Dust and scratches on real film, against an expert's retouching (Ivanova, Williamson and Henderson, 2023)."""

from pathlib import Path

import numpy as np

from benchmarks.repair.common import Row, psnr, read, restored

TARGET = 39.9


def score(data: Path) -> list[Row]:
    film = data / "real" / "film"
    scans, truths, run = read(film / "dusty"), read(film / "retouched"), restored(film / "dusty", "repair=[dust]")
    rows, scores = [], []
    for name, scan in scans.items():
        before, after = psnr(scan, truths[name]), psnr(run.pictures[name], truths[name])
        changed = (run.pictures[name] != scan).any(axis=2).mean()
        found = f"{after:.2f} dB from {before:.2f}; {changed:.2%} of its pixels changed"
        rows.append(Row(f"dust: {name}", found, "better than its input", after > before))
        scores.append((before, after))
    before, after = np.mean(scores, axis=0)
    return [Row("dust: real/film", f"{after:.2f} dB from {before:.2f}", f"{TARGET} dB", bool(after >= TARGET)), *rows]
