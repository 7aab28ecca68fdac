"""What was found in an archive's files and what was done about it, in plain sentences, from their `details`."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from pipeline.evaluation.review.previews import over_own_white
from pipeline.inverse.diagnostics import DAMAGE_LEFT, DETAIL_AT_RISK, POOR_FIT

Details = Mapping[str, Any]
_STATED = {"mask": "filled what its mask marks", "blur": "undid the stated blur", "downsample": "enlarged it"}
_DONE = {
    "dust": "Removed dust or scratches from {}",
    "mask": "Filled what the masks mark in {}",
    "blur": "Sharpened {}",
    "fading": "Restored the faded colours of {}",
    "downsample": "Enlarged {}",
}


def noise_levels(details: Details) -> float | None:
    """The estimated noise, or else the stated, in levels of 255."""
    # The noise that is recorded for a blur includes its kernel's error.
    if "blur" in details.get("found", {}) and "levels" in details["found"].get("noise", {}):
        return float(details["found"]["noise"]["levels"])
    sigma = details.get("estimated_noise", details.get("noise", {}).get("sigma"))
    return None if sigma is None else 255 * sigma * over_own_white(details)


def repaired_kinds(details: Details) -> tuple[str, ...]:
    """The kinds of damage that were found and repaired, and those of the operators that were stated."""
    if "operator" not in details:
        return ()
    findings = details.get("found", {})
    found = [kind for kind, each in findings.items() if "left" not in each and kind != "noise"]
    steps = (step["kind"] for step in details["operator"].get("operators", [details["operator"]]))
    stated = ["dust" if kind == "mask" and "dust" in findings else kind for kind in steps if kind != "identity"]
    denoised = details["noise"].get("sigma") != 0 and details.get("grain_kept") != 1
    return tuple(dict.fromkeys([*["noise"] * denoised, *found, *stated]))


def account(details: Details) -> str:
    """One file's, without the amount that it changed."""
    found, repaired = details.get("found", {}), repaired_kinds(details)
    sentences = []
    for kind, each in found.items():
        verdict = "and repaired it" if kind in repaired else "and left it"
        verdict = "and left some of it" if kind in repaired and "left" in each else verdict
        sentences.append(
            f"Found {each['words']}, {verdict}" + (f", because {each['left']}." if "left" in each else ".")
        )
        sentences += [f"Detail may be lost, because {each['risk']}."] if "risk" in each else []
    for kind in (kind for kind in repaired if kind not in found):
        done = "removed noise" if kind == "noise" else _STATED.get(kind, f"undid the stated {kind}")
        sentences.append(f"{done.capitalize()}.")
    if POOR_FIT in details.get("flags", ()):
        sentences.append(f"The result does not fit the original{_suggestion(details)}.")
    return " ".join(sentences) or ("Found nothing to repair." if "operator" in details else "")


def _suggestion(details: Details) -> str:
    if (sigma := details.get("suggested_sigma")) is None:
        return ""
    return f": try operator.sigma={sigma:g}" if sigma else ": it shows no such blur"


class Tally:
    """A whole archive's."""

    def __init__(self) -> None:
        self.files = 0
        self._done, self._flags = Counter[str](), Counter[str]()
        self._levels, self._shares = array("f"), array("f")
        self._examples: dict[str, tuple[str, str]] = {}

    def add(self, name: str, details: Details) -> None:
        self.files += 1
        self._done.update(repaired := repaired_kinds(details) or ("nothing",))
        if "noise" in repaired and (levels := noise_levels(details)):
            self._levels.append(levels)
        if "dust" in repaired and "share" in (dust := details["found"]["dust"]):
            self._shares.append(dust["share"])
        findings = details.get("found", {}).values()
        reasons = {
            DAMAGE_LEFT: next((f"{each['words']}, because {each['left']}" for each in findings if "left" in each), ""),
            DETAIL_AT_RISK: next((each["risk"] for each in findings if "risk" in each), ""),
            POOR_FIT: _suggestion(details),
        }
        for flag in reasons.keys() & details.get("flags", ()):
            self._flags[flag] += 1
            self._examples[flag] = min(self._examples.get(flag, (name, reasons[flag])), (name, reasons[flag]))

    def sentences(self) -> list[str]:
        return [f"  {each}" for each in (*self._repairs(), *self._doubts())]

    def _repairs(self) -> Iterator[str]:
        def of_all(kind: str) -> str:
            return f"{self._done[kind]:,} of {self.files:,} images" if self.files > 1 else "the image"

        if self._done["noise"]:
            typical = f" (typically {median(self._levels):.2g} of 255 levels)" if self._levels else ""
            yield f"Removed grain from {of_all('noise')}{typical}."
        for kind in (kind for kind in _DONE if self._done[kind]):
            shown = kind == "dust" and self._shares
            typical = f" (typically {100 * median(self._shares):.2g}% of the picture)" if shown else ""
            yield f"{_DONE[kind].format(of_all(kind))}{typical}."
        if left := self._done["nothing"]:
            yield "1 was left as it was." if left == 1 else f"{left:,} were left as they were."

    def _doubts(self) -> Iterator[str]:
        for flag, (name, reason) in sorted(self._examples.items()):
            which = name if self._flags[flag] == 1 else f"{self._flags[flag]:,} images, such as {name}"
            if flag == DAMAGE_LEFT:
                yield f"Damage was seen and left in {which}" + (f": {reason}." if reason else ".")
            elif flag == DETAIL_AT_RISK:
                yield f"Detail may be lost in {which}" + (f", because {reason}." if reason else ".")
            elif reason:
                yield f"The stated blur does not fit {which}{reason}."
