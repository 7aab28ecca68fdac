"""Configs as text: every key for --help, and the resolved values for --dry-run."""

import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from pipeline.settings import Settings, alternatives, choices, flatten, implied_kind, item_types, kind_of, members

_WIDTH = 100


def to_yaml(config: Settings) -> str:
    """Every setting, as a file that gives the same config again."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=float("inf"))


def to_arguments(config: Settings) -> list[str]:
    """The settings that are not the defaults, as key=value arguments that give the same config again."""
    defaults = {key: _default(field) for key, field in type(config).model_fields.items()}
    chosen = {key: value for key, value in config if value != defaults[key]}
    # One key's default may follow from another key.
    implied = type(config).model_validate(chosen)
    stated = {key: _stated(value) for key, value in config if (key in chosen or value != getattr(implied, key))}
    return [f"{key}={_typed(value)}" for key, value in flatten(stated).items()]


def _stated(value: Any) -> Any:
    """A group of settings as its kind and those keys that are not its defaults."""
    if not isinstance(value, Settings):
        return [_stated(each) for each in value] if isinstance(value, tuple) else to_jsonable_python(value)
    fields = type(value).model_fields
    return {key: _stated(each) for key, each in value if key == "kind" or each != _default(fields[key])}


def _typed(value: Any) -> str:
    plain = isinstance(value, str) and not value.startswith(tuple("[{\"'")) and value.lower() not in ("", "~", "null")
    return value if plain else json.dumps(value, ensure_ascii=False)


def describe_keys(model: type[Settings], groups: Mapping[str, Sequence[str]] = {}) -> str:
    """Each dotted key once, with its default, its meaning, its choices and the kinds that have it.

    `groups` gives headings, and the top-level keys that go under each. Keys that it does not name follow the first.
    """
    if not groups:
        return "\n".join(_lines([model], "", None, ()))
    named = {key for keys in groups.values() for key in keys}
    rest = [key for key in model.model_fields if key not in named]
    # A choice by kind has many keys, so each gets a heading of its own.
    nested = {f"The {key}": [key] for key in rest if members(model.model_fields[key].annotation)}
    first, *later = groups.items()
    plain = ("Other keys", [key for key in rest if [key] not in nested.values()])
    sections = []
    for heading, keys in (first, plain, *nested.items(), *later):
        if lines := [line for key in keys for line in _lines([model], "", None, (), only=key)]:
            sections.append("\n".join([f"{heading}:", *lines]))
    return "\n\n".join(sections)


def _lines(
    models: list[type[Settings]], prefix: str, default: Any, above: tuple[Any, ...], only: str | None = None
) -> Iterator[str]:
    """The keys of one section, which holds one of `models` and is `default` if left out."""
    fields: dict[str, dict[type[Settings], FieldInfo]] = defaultdict(dict)
    for model in models:
        for name, field in model.model_fields.items():
            if name != "kind" and only in (None, name):
                fields[name][model] = field
    for name, owners in fields.items():
        defaults = {
            model: getattr(default, name) if type(default) is model else _default(field)
            for model, field in owners.items()
        }
        nested = list(dict.fromkeys(each for field in owners.values() for each in members(field.annotation)))
        if not nested or set(nested) <= {*above, *models}:
            yield from _key_lines(prefix + name, owners, defaults, everywhere=len(owners) == len(models))
            continue
        model, field = next(iter(owners.items()))
        if any(map(kind_of, nested)):
            yield from _kind_lines(f"{prefix}{name}.kind", field, nested, defaults[model])
        yield from _lines(nested, f"{prefix}{name}.", defaults[model], (*above, *models))


def _kind_lines(key: str, field: FieldInfo, models: list[type[Settings]], default: Any) -> Iterator[str]:
    implied = implied_kind(field.rebuild_annotation())
    kind = default.get("kind", implied) if isinstance(default, dict) else getattr(default, "kind", default)
    yield f"  {key}  ({_shown(kind)})"
    note = f"Its other keys alone imply {implied}." if implied not in (None, kind) else None
    yield from _wrapped(field.description, note, "One of:")
    for model in filter(kind_of, models):
        summary = inspect.cleandoc(model.__doc__ or "").partition("\n\n")[0]
        yield from _wrapped(f"{kind_of(model)}: {summary}" if summary else kind_of(model), indent=8, hanging=2)


def _key_lines(
    key: str, owners: dict[type[Settings], FieldInfo], defaults: dict[type[Settings], Any], everywhere: bool
) -> Iterator[str]:
    shown = _kinds_by_text({model: _shown(value) for model, value in defaults.items()})
    meanings = _kinds_by_text({model: _meaning(field) for model, field in owners.items()})
    if "required" in shown and any(map(kind_of, owners)):
        # The job runs without it, unless one of these kinds is chosen.
        shown = {"needed" if text == "required" else text: kinds for text, kinds in shown.items()}
        label = f"needed for {shown['needed']}"
    else:
        label = next(iter(shown))
    yield f"  {key}" + (f"  ({label})" if len(shown) == 1 else "")
    for meaning, kinds in meanings.items():
        yield from _wrapped(None if everywhere and len(meanings) == 1 else f"[{kinds}]", meaning)
    if len(shown) > 1:
        yield from _wrapped("; ".join(f"{text} for {kinds}" for text, kinds in shown.items()))


def _kinds_by_text(texts: dict[type[Settings], str]) -> dict[str, str]:
    return {
        text: ", ".join((kind_of(model) or "no kind") for model in texts if texts[model] == text)
        for text in texts.values()
    }


def _meaning(field: FieldInfo) -> str:
    options = alternatives(field.annotation)
    items = [item for option in options for item in item_types(option)]
    listed = ", ".join(dict.fromkeys(str(choice) for each in (field.annotation, *items) for choice in choices(each)))
    if items and int in options:
        form = ""
    elif items:
        form = f"A list of: {listed}." if listed else "A list."
    elif all(choices(option) or option is type(None) for option in options):
        form = f"One of: {listed}."
    else:
        form = f"Also takes: {listed}." if listed and listed not in (field.description or "") else ""
    return f"{field.description or ''} {form}".strip()


def _default(field: FieldInfo) -> Any:
    """Ellipsis where there is none."""
    return ... if field.is_required() else field.get_default(call_default_factory=True, validated_data={})


def _shown(default: Any) -> str:
    if default is ...:
        return "required"
    if default is None:
        return "optional"
    text = yaml.safe_dump(
        [to_jsonable_python(default)], default_flow_style=True, allow_unicode=True, width=float("inf")
    )
    return f"default {text.strip()[1:-1]}"


def _wrapped(*sentences: str | None, indent: int = 6, hanging: int = 0) -> list[str]:
    text = " ".join(filter(None, sentences))
    return textwrap.wrap(text, _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * (indent + hanging))
