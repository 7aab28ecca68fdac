"""The keys of `compare`, and the combinations of settings that they stand for."""

import json
import math
from collections.abc import Mapping
from itertools import product
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, create_model

from pipeline.configuration import build_config, overlaid
from pipeline.errors import Refused
from pipeline.settings import flatten, kind_of, members
from pipeline.workflows.common.config import PathOrUri
from pipeline.workflows.restore.config import PER_FILE, RestoreConfig

MAX_TRIALS, MAX_ROWS = 64, 1000
TRIED = (*PER_FILE, "model", "tile")


def _lists(value: Any) -> Any:
    if not isinstance(value, Mapping) or not value:
        raise ValueError("it takes a list for each setting to try, as in try.strength=[0.5,1,2]")
    lists = {key: list(each) if isinstance(each, list | tuple) else [each] for key, each in flatten(value).items()}
    for key, values in lists.items():
        if key.partition(".")[0] not in TRIED:
            raise ValueError(f"{key} cannot be tried. Try {', '.join(TRIED)}, or a key below one of them")
        if not values:
            raise ValueError(f"the list for {key} is empty")
    if (trials := math.prod(map(len, lists.values()))) > MAX_TRIALS:
        raise ValueError(f"that makes {trials:,} combinations, and the limit is {MAX_TRIALS}. Try fewer at a time")
    return lists


_TO_TRY = Field(description="A list for each setting to try, as in try.strength=[0.5,1,2]. Every combination is run.")
# Python does not allow `try` as a name in a class's body.
_WithTry: Any = create_model(
    "_WithTry",
    __base__=RestoreConfig,
    **{"try": (Annotated[dict[str, list[Any]], BeforeValidator(_lists)], _TO_TRY)},  # type: ignore[call-overload]
)


class Trial(NamedTuple):
    label: str
    """The tried settings, as they are typed."""
    config: RestoreConfig


class CompareConfig(_WithTry):
    """From Python: `CompareConfig(input=…, output=…, **{"try": {"strength": [0.5, 1]}})`."""

    output: PathOrUri = Field(description="The folder for report.html and its pictures. A rerun replaces them.")
    limit: int = Field(12, ge=1, le=MAX_ROWS, description="The size of the sample, drawn from all over the input.")

    def trials(self) -> list[Trial]:
        lists, trials = getattr(self, "try"), dict[str, Trial]()
        job = {key: value for key, value in self.stated().items() if key not in ("try", "limit")}
        # A kind is chosen first, since a new one starts from its own defaults.
        kinds = [key for key in lists if "." not in key or key.endswith(".kind")]
        used = set(kinds)
        for values in product(*lists.values()):
            chosen = dict(zip(lists, values, strict=True))
            base = overlaid(job, {key: chosen[key] for key in kinds})
            chosen = {key: value for key, value in chosen.items() if key in kinds or _applies(key, base, kinds)}
            used |= chosen.keys()
            label = " ".join(f"{key}={_typed(value)}" for key, value in chosen.items())
            trials[label] = Trial(
                label, _built(overlaid(base, {key: chosen[key] for key in chosen.keys() - kinds}), label)
            )
        for key in sorted(lists.keys() - used):
            raise Refused(f"try.{key} is not a setting of any of the kinds that are tried.")
        return list(trials.values())

    def describe_plan(self) -> str:
        return f"{len(self.trials())} combinations on {super().describe_plan()}"


def _built(values: Mapping[str, Any], label: str) -> RestoreConfig:
    try:
        return build_config(RestoreConfig, values)
    except Refused as error:
        raise Refused(f"trying {label}: {error}") from error


def _applies(key: str, base: Mapping[str, Any], kinds: list[str]) -> bool:
    """Where several kinds are tried, a key such as solver.step_size varies only for those that have it."""
    group, name = key.split(".")[:2]
    if group not in kinds and f"{group}.kind" not in kinds:
        return True
    kind = base[group].get("kind") if isinstance(base[group], Mapping) else base[group]
    models = members(RestoreConfig.model_fields[group].annotation)
    return any(name in each.model_fields for each in models if kind_of(each) == str(kind).strip().lower())


def _typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)
