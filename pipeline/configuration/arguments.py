"""Files and key=value arguments as one nested mapping.

Scalars stay the text that was typed, because only a setting's type can tell whether 007, no or 1e3 is a name.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pipeline.errors import Refused
from pipeline.settings import MAX_DEPTH

MAX_BYTES = 100_000
MAX_VALUES = 10_000
MAX_CHARACTERS = 1_000_000

_ASSIGNMENT = re.compile(r"\w[\w.\[\]-]*=")
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge|seq|map)")


def read_arguments(arguments: Sequence[str], over: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Later arguments win. `plugins`, which is needed before the rest can be checked, is a list of names if present.

    `over` holds the values to start from.
    """
    values = dict(over or {})
    for assigns, run in itertools.groupby(arguments, lambda argument: bool(_ASSIGNMENT.match(argument))):
        for layer in [_read_assignments(list(run))] if assigns else map(_read_file, run):
            values = _merged(values, layer, new_kind_starts_afresh=True)
    if "plugins" in values:
        plugins = values["plugins"] or []
        values["plugins"] = plugins if isinstance(plugins, list) else [plugins]
        if not all(isinstance(name, str) and "," not in name for name in values["plugins"]):
            raise Refused("plugins takes names of modules, as in plugins=[my.operators,my.solvers].")
    return values


def overlaid(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As if `changes`, by their dotted keys, were given as arguments after a config file that holds `values`."""
    layer: dict[str, Any] = {}
    for key, value in changes.items():
        layer = _merged(layer, _nested(key, value, f"{key:.80}"), new_kind_starts_afresh=False)
    return _merged(dict(values), layer, new_kind_starts_afresh=True)


def _read_assignments(arguments: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if text.startswith(("[", "{", '"', "'")):
            value = _Document(key, numbered=False).read(text)
        else:
            value = None if text in _NULLS else text
        values = _merged(values, _nested(key, value, f"{key:.80}"), new_kind_starts_afresh=False)
    return values


def _read_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = (
            ""
            if path.lower().endswith((".yaml", ".yml"))
            else " A setting is written key=value, with no dashes or spaces."
        )
        raise Refused(f'The config file "{path}" cannot be read: {error.strerror}.{hint}') from error
    values = _Document(path, numbered=True).read(content)
    if not isinstance(values, dict | None):
        raise Refused(f'{path}, line 1: a config file holds lines of the form "key: value".')
    return values or {}


def _nested(key: str, value: Any, where: str) -> dict[str, Any]:
    parts = key.split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise Refused(f"{where}: a key is up to {MAX_DEPTH} names with single dots between them, such as solver.steps.")
    if "[" in key or any(part.isdigit() for part in parts[1:]):
        raise Refused(f"{where}: one item of a list cannot be set alone. Give the whole list, as in [a,b].")
    # Each key that `compare` is to try keeps its own list, even where one lies below another.
    for part in reversed(["try", ".".join(parts[1:])] if parts[0] == "try" and parts[1:] else parts):
        value = {part: value}
    return value


def _merged(old: Any, new: Any, new_kind_starts_afresh: bool) -> Any:
    """`new` over `old`. Beside a mapping, a bare word stands for its kind."""
    if not (isinstance(old, dict) or isinstance(new, dict)) or not all(isinstance(x, dict | str) for x in (old, new)):
        return new
    old, new = ({"kind": side} if isinstance(side, str) else side for side in (old, new))
    kinds = {str(side["kind"]).strip().lower() for side in (old, new) if "kind" in side}
    if new_kind_starts_afresh and len(kinds) > 1:
        return new
    return old | {key: _merged(old.get(key), value, new_kind_starts_afresh) for key, value in new.items()}


def _overlap(first: Any, second: Any) -> bool:
    """Whether both give a value to one key."""
    if not (isinstance(first, dict) or isinstance(second, dict)):
        return True
    first, second = (side if isinstance(side, dict) else {"kind": side} for side in (first, second))
    return any(_overlap(first[key], value) for key, value in second.items() if key in first)


class _ShallowLoader(yaml.SafeLoader):
    """Stops early, because the scanner's time grows with the square of the depth."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > 2 * MAX_DEPTH:
            raise RecursionError
        super().fetch_more_tokens()


class _Document:
    """One chunk of YAML. Its nodes are walked and never constructed, so no tag can run code."""

    def __init__(self, source: str, numbered: bool) -> None:
        self.source, self.numbered = source, numbered
        self.visited = self.characters = 0

    def read(self, content: bytes | str) -> Any:
        if len(content) > MAX_BYTES:
            raise Refused(f"{self.source} is larger than {MAX_BYTES:,} bytes, the limit for a config.")
        try:
            root = yaml.compose(content, _ShallowLoader)
        except yaml.MarkedYAMLError as error:
            raise Refused(self._syntax_fault(error)) from error
        except yaml.reader.ReaderError as error:
            line = len(content[: error.position + 1].splitlines())
            raise Refused(f"{self._where(line)}: this is not plain text in UTF-8. Save it as that.") from error
        except RecursionError:
            raise Refused(f"{self.source} is nested more than {MAX_DEPTH} levels deep.") from None
        return self._value(root, 0) if root else None

    def _where(self, line: int | None) -> str:
        return f"{self.source}, line {line}" if self.numbered and line else self.source

    def _syntax_fault(self, error: yaml.MarkedYAMLError) -> str:
        context = error.context or ""
        if context and self.numbered and error.context_mark:
            context += f" from line {error.context_mark.line + 1}"
        line = error.problem_mark.line + 1 if error.problem_mark else None
        cause = ", ".join(filter(None, (context, error.problem)))
        if "'\\t'" in cause:
            remedy = "Use spaces, not tabs."
        elif error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            remedy = "It holds no-break spaces, as text from a web page does. Replace them with plain ones."
        elif "double-quoted" in cause and "escape" in cause:
            remedy = "Put text with backslashes in single quotes."
        elif self.numbered:
            remedy = 'Check the indentation, brackets and quotes, and that each setting reads "key: value".'
        else:
            remedy = f"Check its brackets and quotes. Text that starts with one is written {self.source}=\"'…'\"."
        return f"{self._where(line)}: this is not valid YAML ({cause}). {remedy}"

    def _value(self, node: yaml.Node, depth: int) -> Any:
        where = self._where(node.start_mark.line + 1)
        # An alias counts each time it is used, which is what stops a few lines from growing into billions.
        self.visited += 1
        if self.visited > MAX_VALUES:
            raise Refused(f"{self.source} holds more than {MAX_VALUES:,} values, counting what its aliases repeat.")
        self._count_text(node)
        if depth > MAX_DEPTH:
            raise Refused(f"{where}: this is nested more than {MAX_DEPTH} levels deep.")
        if not _PLAIN_TAG.fullmatch(node.tag):
            raise Refused(f"{where}: the tag {node.tag} is not supported. Write a plain value, in quotes if need be.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def _count_text(self, node: yaml.Node) -> None:
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.characters > MAX_CHARACTERS:
            raise Refused(
                f"{self.source} holds more than {MAX_CHARACTERS:,} characters, counting what its aliases repeat."
            )

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen = set()
        for key, child in node.value:
            where = self._where(key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise Refused(f"{where}: a key must be a name. Put a value that starts with {{ in quotes.")
            self._count_text(key)
            if ":" in key.value or "=" in key.value:
                raise Refused(f'{where}: write {key.value:.80} as "key: value", with a space after the colon.')
            value = self._value(child, depth + 1 + key.value.count("."))
            if key.tag.endswith(":merge"):
                parents = value if isinstance(value, list) else [value]
                if not all(isinstance(parent, dict) for parent in parents):
                    raise Refused(f"{where}: << takes a mapping, or a list of them.")
                for parent in parents:
                    inherited = parent | inherited
                continue
            entry = _nested(key.value, value, where)
            if key.value in seen or _overlap(own, entry):
                raise Refused(f"{where}: {key.value} is set twice. Keep one.")
            seen.add(key.value)
            own = _merged(own, entry, new_kind_starts_afresh=False)
        return inherited | own
