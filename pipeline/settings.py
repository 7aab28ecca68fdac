"""The base of every config, choices by `kind`, and validation errors in plain words."""

import difflib
import json
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from pipeline.errors import Refused

MAX_JSON_BYTES = 8 * 2**20
MAX_JSON_VALUES = 250_000
MAX_DEPTH = 32


class Settings(BaseModel):
    """Frozen, finite, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def parse_json(text: str | bytes) -> Any:
    """JSON that is small and shallow enough to validate, print and copy. Any other raises ValueError."""
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        root = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level, count = [root], 0
    for _ in range(MAX_DEPTH + 1):
        if (count := count + len(level)) > MAX_JSON_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_JSON_VALUES:,} values")
        holders = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for holder in holders for value in holder]):
            return root
    raise too_deep


def default_kind(kind: str) -> BeforeValidator:
    """For a union of choices: `kind` may be left out, and its letter case does not matter."""
    return BeforeValidator(partial(_with_kind, kind))


def _with_kind(kind: str, value: Any) -> Any:
    if isinstance(value, str):
        value = {"kind": value}
    if isinstance(value, Mapping):
        return {**value, "kind": str(value.get("kind", kind)).strip().lower()}
    return value


class Extensible(Settings):
    """A family of choices that plugins add to: defining a subclass with a `kind` of its own registers it.

    The root of each family sets `kinds = {}`.
    """

    kinds: ClassVar[dict[str, Any]]
    allows_variants: ClassVar[bool] = False
    """Whether a subclass may keep its parent's kind. It then works in Python, and the kind still names the parent."""
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        kind = cls.model_fields["kind"].default
        if not isinstance(kind, str):
            return
        other = cls.kinds.get(kind.lower(), cls)
        if cls.allows_variants and other is not cls and issubclass(cls, other):
            return
        if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(f'the kind "{kind}" is taken by {other.__module__}.{other.__qualname__}. Choose another.')
        cls.kinds[kind.lower()] = cls

    @classmethod
    def parse(cls, value: Any) -> Self:
        """The member that a mapping's `kind` names. Kinds are looked up, never imported."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            value = {"kind": value}
        known = {kind: member for kind, member in cls.kinds.items() if issubclass(member, cls)}
        if not isinstance(value, Mapping) or "kind" not in value:
            raise ValueError(f"it needs a kind, one of: {', '.join(sorted(known)) or 'those of your plugins'}")
        member = known.get(str(value["kind"]).strip().lower())
        if member is None:
            choose = f"Choose from: {', '.join(sorted(known))}. " if known else ""
            raise ValueError(
                f'the kind "{value["kind"]!s:.80}" is unknown. {choose}'
                "A kind of your own needs its module in plugins, or imported"
            )
        kind = member.model_fields["kind"].default
        if missing := sorted(member.__abstractmethods__):
            raise ValueError(f'the kind "{kind}" lacks the method {missing[0]}. Add it to {member.__qualname__}')
        return _tagged(member).validate_python({kind: {**value, "kind": kind}})[kind]


@cache
def _tagged(member: Any) -> TypeAdapter[dict[str, Any]]:
    """Validates a member under its kind, so that a fault's path names the kind, as it does in a union of choices."""
    return TypeAdapter(dict[str, member])


def alternatives(annotation: Any) -> list[Any]:
    """The types that a union offers, without their annotations."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [option for argument in get_args(annotation) for option in alternatives(argument)]
    return [annotation]


def members(annotation: Any) -> list[type[Settings]]:
    """The Settings classes that a field of this type may hold."""
    found: list[type[Settings]] = []
    for option in alternatives(annotation):
        if isinstance(option, type) and issubclass(option, Extensible):
            found += [member for member in option.kinds.values() if issubclass(member, option)]
        elif isinstance(option, type) and issubclass(option, Settings):
            found.append(option)
    return list(dict.fromkeys(found))


def choices(annotation: Any) -> list[Any]:
    """The fixed values that a field of this type may hold."""
    return [value for option in alternatives(annotation) if get_origin(option) is Literal for value in get_args(option)]


def item_types(annotation: Any) -> list[Any]:
    """What a list or a tuple holds. Empty for any other type."""
    listlike = get_origin(annotation) in (tuple, list, Sequence)
    return [item for item in get_args(annotation) if item is not ...] if listlike else []


def kind_of(model: type[Settings]) -> str | None:
    field = model.model_fields.get("kind")
    return field.default if field and isinstance(field.default, str) else None


def implied_kind(annotation: Any) -> str | None:
    """The kind that `default_kind` gave to a field of this type."""
    fill = getattr(annotation, "func", None)
    if isinstance(fill, partial) and fill.func is _with_kind:
        return fill.args[0]
    return next(filter(None, map(implied_kind, get_args(annotation))), None)


def dotted_keys(models: list[type[Settings]], prefix: str = "") -> Iterator[tuple[str, type[Settings], str]]:
    """Every key below these models, as (dotted key, the class that has it, its field name)."""

    def below(models: list[type[Settings]], prefix: str, above: set[Any]) -> Iterator[tuple[str, type[Settings], str]]:
        for model in models:
            for name, field in model.model_fields.items():
                # A kind may hold another of its own family, and so on without end.
                if set(nested := members(field.annotation)) <= above:
                    yield prefix + name, model, name
                else:
                    yield from below(nested, f"{prefix}{name}.", above | set(nested))

    return below(models, prefix, set(models))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def explain(error: ValidationError, models: list[type[Settings]], prefix: str = "") -> str:
    """The first fault as one message that names the key, the value and the remedy."""
    # A misspelt key often leaves a required one missing as well, so it comes first.
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = _Place(fault, models, prefix)
    key, value, context = place.key, fault["input"], fault.get("ctx", {})
    dot = f"{key}." if key else ""
    kinds = ", ".join(filter(None, map(kind_of, place.held())))
    match fault["type"]:
        case "extra_forbidden":
            return _unknown_key(place, value, [each for each, _, _ in dotted_keys(models, prefix)])
        case "missing" if isinstance(fault["loc"][-1], str):
            remedy = f"Add {dot}kind=…, one of: {kinds}." if kinds else f"Add {key}=…"
            return f"{key} is required. {remedy}" + (f" ({place.about.rstrip('.')})" if place.about else "")
        case "union_tag_invalid":
            return f"{dot}kind {_quoted(context['tag'])} is unknown. Choose from: {kinds}."
        case "union_tag_not_found":
            return f"{dot}kind is required. Choose from: {kinds}."
        case "value_error" | "assertion_error":
            return f"{key}{': ' if key else ''}{str(context['error']).rstrip('.')}."
        case "json_invalid":
            return f"{key or 'it'} is not valid JSON: {context['error']}."
        case "model_type" | "model_attributes_type" if key and place.held():
            example = next((each for each, _, _ in dotted_keys(place.held(), dot)), f"{dot}KEY")
            return f"{key} is {_quoted(value)}, but it is a group of settings. Set one of them, such as {example}."
    if isinstance(value, Mapping) and not place.held() and (inner := [name for name in value if name != "kind"]):
        return f"{dot}{inner[0]} is not a setting. Give {key} its whole value, as {key}=…"
    # A union fails once for each of its alternatives.
    wishes = [_wish(each) for each in error.errors()[:10] if _Place(each, models, prefix).key == key] or [_wish(fault)]
    hint = " A list is written [a,b]." if key.endswith("]") and isinstance(value, str) and "," in value else ""
    wish = ", or ".join(dict.fromkeys(wishes)).replace(", or be ", ", or ")
    return f"{key or 'The value'} is {_quoted(value)}. It should {wish}.{hint}"


def checked(model: type[S], **arguments: Any) -> S:
    """A function's arguments as settings. The first fault is refused in plain words."""
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise Refused(explain(error, [model])) from None


class _Place:
    """Where a fault is, as users write it. Pydantic's own path also names the union members that it tried."""

    def __init__(self, fault: ErrorDetails, models: list[type[Settings]], prefix: str) -> None:
        self.key = self.parent = prefix.rstrip(".")
        self.types: list[Any] = list(models)
        self.siblings: list[type[Settings]] = []
        self.chosen: list[type[Settings]] = []
        self.about: str | None = None
        chosen: list[type[Settings]] = []
        for index, part in enumerate(fault["loc"], start=1):
            unknown = fault["type"] == "extra_forbidden" and index == len(fault["loc"])
            held = self.held()
            tagged = [model for model in held if kind_of(model) == part]
            fields = [model.model_fields[str(part)] for model in chosen or held if part in model.model_fields]
            if isinstance(part, int):
                self.key += f"[{part}]"
                self.types = [item for each in self.types for kind in alternatives(each) for item in item_types(kind)]
            elif tagged and not chosen and not unknown:
                chosen = tagged
            elif fields or unknown or (part.isidentifier() and not self._is_union()):
                self.parent, self.key = self.key, f"{self.key}.{part}".removeprefix(".")
                self.siblings, self.chosen, chosen = held, chosen or held, []
                self.types = [field.annotation for field in fields]
                self.about = fields[0].description if fields else None

    def _is_union(self) -> bool:
        return any(len([each for each in alternatives(kind) if each is not type(None)]) > 1 for kind in self.types)

    def held(self) -> list[type[Settings]]:
        return [model for annotation in self.types for model in members(annotation)]


def _unknown_key(place: _Place, value: Any, everywhere: list[str]) -> str:
    dot = f"{place.parent}." if place.parent else ""
    name = place.key.removeprefix(dot)
    if owners := [kind for model in place.siblings if name in model.model_fields and (kind := kind_of(model))]:
        this = f"the kind {kind_of(place.chosen[0])}" if len(place.chosen) == 1 else "this kind"
        return f"{place.key} is not a setting of {this}. It belongs to {dot}kind={'|'.join(owners)}."
    rest = next(iter(flatten(value, ".")), "") if isinstance(value, Mapping) else ""
    typed = (name + rest).lower().replace("-", "_")
    nearby = [each for each, _, _ in dotted_keys(place.chosen)]
    sections = [each for model in place.chosen for each in model.model_fields]
    ends = {each: each.rpartition(".")[2] for each in everywhere}
    end = difflib.get_close_matches(typed.rpartition(".")[2], list(ends.values()), 1, 0.8)
    guesses = (
        [dot + each for each in difflib.get_close_matches(typed, nearby + sections, 1, 0.8)]
        or [each for each in ends if [ends[each]] == end][:3]
        or [dot + each for each in difflib.get_close_matches(typed, nearby + sections, 1)]
    )
    few = dict.fromkeys(sections) if len(set(sections)) <= 12 else {}
    otherwise = f"Use: {', '.join(few)}." if few else "--help lists them."
    remedy = f"Did you mean {' or '.join(guesses)}?" if guesses else otherwise
    return f"{place.key + rest:.120} is not a setting. {remedy}"


def _wish(fault: ErrorDetails) -> str:
    """What a value should be or have, from pydantic's "Input should be …"."""
    wish = re.sub(r"^.*? should |, (unable to|got a) .*| after validation", "", fault["msg"])
    plain = {"integer": "a whole number", "boolean": "true or false", "string": "text", "tuple": "a list"}
    return re.sub(r"a valid (\w+)", lambda match: plain.get(match[1], f"a {match[1]}"), wish).replace("'", "")


def _quoted(value: Any) -> str:
    text = "empty" if value is None else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= 80 else text[:79] + "…"
