"""Converting the strings that a user typed into a validated config."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeVar

from pydantic import ValidationError

from pipeline.errors import Refused
from pipeline.settings import Settings, alternatives, choices, explain, implied_kind, item_types, kind_of, members

S = TypeVar("S", bound=Settings)

_WHOLE = re.compile(r"0|-?[1-9]\d{0,29}", re.ASCII)
_DECIMAL = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?", re.ASCII)


def build_config(model: type[S], values: Mapping[str, Any]) -> S:
    try:
        return model.model_validate(_section(model, values))
    except ValidationError as error:
        raise Refused(explain(error, [model])) from error


def _section(model: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    prepared = dict(values)
    for name, field in model.model_fields.items():
        if name not in values:
            continue
        annotation = field.rebuild_annotation()
        if values[name] is None and members(annotation) and type(None) not in alternatives(annotation):
            # A heading whose lines are all commented out.
            del prepared[name]
        else:
            prepared[name] = _prepared(annotation, values[name])
    return prepared


def _prepared(annotation: Any, value: Any) -> Any:
    """The value in a form that pydantic reads as it was meant. What is wrong is left for pydantic to find."""
    options = alternatives(annotation)
    if isinstance(value, Mapping) and (models := members(annotation)):
        kind = str(value.get("kind", implied_kind(annotation))).strip().lower()
        chosen = [model for model in models if str(kind_of(model)).lower() == kind]
        if "kind" not in value:
            # A union's own validator may tell the kind from the keys.
            chosen = [model for model in chosen + models if value.keys() <= model.model_fields.keys()]
        return _section(chosen[0], value) if chosen else value
    if isinstance(value, str):
        for choice in choices(annotation):
            if str(choice).lower() == value.strip().lower():
                return choice
    lists = [items for option in options if (items := item_types(option))]
    if lists and value is None:
        return None if type(None) in options else []
    if lists and (isinstance(value, list) or all(item_types(each) or each is type(None) for each in options)):
        items = list(value) if isinstance(value, list | tuple) else [value]
        return [_prepared(lists[0][min(index, len(lists[0]) - 1)], item) for index, item in enumerate(items)]
    return _number(options, value) if isinstance(value, str) else value


def _number(options: list[Any], text: str) -> Any:
    """Given text, pydantic prefers str to int, takes 1.0 for the count and not the fraction, and refuses 1e5 steps."""
    if int in options and _WHOLE.fullmatch(text):
        return int(text)
    if not _DECIMAL.fullmatch(text) or text.isdigit():
        return text
    if float in options:
        return float(text)
    return int(Decimal(text)) if int in options and Decimal(text) == int(Decimal(text)) else text
