"""What was found in an archive's files and what was done about it, in plain sentences, from their `details`."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from pipeline.evaluation.review.previews import over_own_white
from pipeline.inverse.diagnostics import DAMAGE_LEFT, DETAIL_AT_RISK, POOR_FIT

Details = Mapping[str, Any]
_STATED = {"mask": "Filled what its mask marks.", "downsample": "Enlarged it."}
_VERBS = {"noise": "removed", "dust": "removed", "blur": "undid", "fading": "corrected"}
_TRACE = 1.5
_DONE = {
    "dust": "Removed dust or scratches from {}",
    "mask": "Filled what the masks mark in {}",
    "blur": "Sharpened {}",
    "fading": "Restored the faded colours of {}",
    "downsample": "Enlarged {}",
}


def noise_was_estimated(details: Details) -> bool:
    return "estimated_noise" in details or "noise" in details.get("confidence", {})


def noise_levels(details: Details) -> float | None:
    """The estimated noise, or else the stated, in levels of 255."""
    found = details.get("found", {})
    seen = found.get("noise", {})
    # The noise that is recorded is the first page's, and for a blur it includes the kernel's error.
    if "levels" in seen and ("blur" in found or seen.get("page", 1) > 1):
        return float(seen["levels"])
    if _is_only_a_kernels_error(details):
        return 0.0
    sigma = details.get("estimated_noise", details.get("noise", {}).get("sigma"))
    return None if sigma is None else 255 * sigma * over_own_white(details)


def _is_only_a_kernels_error(details: Details) -> bool:
    found = details.get("found", {})
    return "blur" in found and "left" not in found["blur"] and "noise" not in found and noise_was_estimated(details)


def repaired_kinds(details: Details) -> tuple[str, ...]:
    """The kinds of damage that were found and repaired, and those of the operators that were stated."""
    if "repaired" in details or "operator" not in details:
        return tuple(details.get("repaired", ()))
    findings = details.get("found", {})
    found = [kind for kind, each in findings.items() if "left" not in each and kind != "noise"]
    steps = (step["kind"] for step in details["operator"].get("operators", [details["operator"]]))
    stated = ["dust" if kind == "mask" and "dust" in findings else kind for kind in steps if kind != "identity"]
    kept = details["noise"].get("sigma") == 0 or details.get("grain_kept") == 1 or _is_only_a_kernels_error(details)
    return tuple(dict.fromkeys([*["noise"] * (not kept), *found, *stated]))


def of_pages(pages: Sequence[Details]) -> dict[str, Any]:
    """What a file's details say of all its pages. Each finding is the first that raised a flag, or else the first."""
    found: dict[str, Details] = {}
    for number, page in enumerate(pages, start=1):
        for kind, each in page.get("found", {}).items():
            if kind not in found or _concern(each) > _concern(found[kind]):
                found[kind] = {**each, "page": number}
    repaired = dict.fromkeys(kind for page in pages for kind in repaired_kinds(page))
    suggested = {key: page[key] for page in reversed(pages) for key in page.keys() & {"suggested_sigma"}}
    return {"repaired": list(repaired), **({"found": found} if found else {}), **suggested}


def _concern(finding: Details) -> tuple[bool, bool]:
    return "left" in finding, "risk" in finding


def account(details: Details) -> str:
    """One file's, without the amount that it changed."""
    found, repaired = details.get("found", {}), repaired_kinds(details)
    sentences = [each for kind in found for each in _of_finding(kind, found[kind], kind in repaired)]
    for kind in (kind for kind in repaired if kind not in found):
        sentences.append(_of_noise(details) if kind == "noise" else _STATED.get(kind, f"Undid the stated {kind}."))
    if "noise" in repaired and 0 < (share := details.get("grain_kept", 0)) < 1:
        sentences.append(f"Kept {share:.0%} of the grain.")
    if POOR_FIT in details.get("flags", ()):
        sentences.append(f"The result does not fit the original{_suggestion(details)}.")
    return " ".join(sentences) or ("Left as it was." if "operator" in details else "")


def _of_finding(kind: str, finding: Details, repaired: bool) -> Iterator[str]:
    start = f"On page {finding['page']}, found" if "page" in finding else "Found"
    if "left" in finding:
        # Of doubtful noise a harmless little is removed. Any other kind was repaired on another page.
        verb = "mostly left" if repaired and kind == "noise" else "left"
        yield f"{start} and {verb} {finding['words']}, because {finding['left']}."
        if repaired and kind != "noise":
            yield f"Repaired {kind} on another page."
    else:
        yield f"{start} and {_VERBS.get(kind, 'repaired') if repaired else 'kept'} {finding['words']}."
    if "risk" in finding:
        yield f"Detail may be lost, because {finding['risk']}."


def _of_noise(details: Details) -> str:
    """Where no estimator reported any: it was stated, or too faint to report, or removed by the first release."""
    if not noise_was_estimated(details):
        return "Removed the stated noise."
    levels = noise_levels(details) or 0
    return "Removed a trace of grain." if levels < _TRACE else f"Removed noise of about {levels:.0f} levels in 255."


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
        if "dust" in repaired and "share" in (dust := details.get("found", {}).get("dust", {})):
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

        about = "typically" if self.files > 1 else "about"
        if self._done["noise"]:
            typical = f" ({about} {median(self._levels):.2g} of 255 levels)" if self._levels else ""
            yield f"Removed grain from {of_all('noise')}{typical}."
        for kind in (kind for kind in _DONE if self._done[kind]):
            shown = kind == "dust" and self._shares
            typical = f" ({about} {100 * median(self._shares):.2g}% of the picture)" if shown else ""
            yield f"{_DONE[kind].format(of_all(kind))}{typical}."
        if left := self._done["nothing"]:
            one = "1" if self.files > 1 else "It"
            yield f"{one} was left as it was." if left == 1 else f"{left:,} were left as they were."

    def _doubts(self) -> Iterator[str]:
        for flag, (name, reason) in sorted(self._examples.items()):
            which = name if self._flags[flag] == 1 else f"{self._flags[flag]:,} images, such as {name}"
            if flag == DAMAGE_LEFT:
                yield f"Damage was seen and left in {which}" + (f": {reason}." if reason else ".")
                yield "Where that was only for doubt, and you see that it is damage, set unsure=repair."
            elif flag == DETAIL_AT_RISK:
                yield f"Detail may be lost in {which}" + (f", because {reason}." if reason else ".")
            elif reason:
                yield f"The stated blur does not fit {which}{reason}."
