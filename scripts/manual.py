"""MkDocs hooks. They add the README and the generated references to the site, and the files that its pages link to."""

import dataclasses
import inspect
import os
import re
import typing
from pathlib import Path

from mkdocs.structure.files import File

import pipeline
from pipeline.cli import JOBS, job_help

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"\]\(((?!\w+:|#)[^)#]+)")
PROMISED = (ROOT / "tests" / "released" / "surface.txt").read_text().splitlines()


def settings_page():
    parts = [
        "# Settings\n\nThis is what `scorepipe JOB --help` prints. In Python, each key is a field of the job's config."
    ]
    return "\n\n".join(parts + [f"## {job}\n\n```\n{job_help(job)}\n```" for job in JOBS])


def api_entry(name):
    module, _, attribute = name.rpartition(".")
    value = getattr(__import__(module, fromlist=[attribute]), attribute)
    if attribute.endswith("Config"):
        job = attribute.removesuffix("Config").lower()
        return f"## `{name}`\n\nThe [settings of `{job}`](settings.md#{job})."
    assert value.__doc__, f"{name} is public, so it needs a docstring"
    lines = [f"## `{name}`"]
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        arguments = ", ".join(each for each in inspect.signature(value).parameters if each != "kind")
        lines.append(f"`{attribute}({arguments})`")
    lines.append(inspect.cleandoc(value.__doc__))
    if attribute in JOBS:
        fields = dataclasses.fields(typing.get_type_hints(value)["return"])
        lines.append("Its result has " + ", ".join(f"`{each.name}`" for each in fields if each.name[0] != "_") + ".")
    return "\n\n".join(lines)


def api_page():
    names = [line.split()[1] for line in PROMISED if line.startswith("name ") and "__" not in line]
    head = f"# Python API\n\nThe names that scorepipe {pipeline.__version__} offers, and that later versions keep."
    return "\n\n".join([head, *map(api_entry, sorted(names, key=lambda name: (name.count("."), name.lower())))])


def on_files(files, config):
    home = (ROOT / "README.md").read_text().replace("](docs/", "](")
    for name, content in {"index.md": home, "settings.md": settings_page(), "api.md": api_page()}.items():
        files.append(File.generated(config, name, content=content))
    targets = {target for page in DOCS.glob("*.md") for target in LINK.findall(page.read_text())}
    for target in sorted(each for each in targets if each.startswith("../") and (DOCS / each).exists()):
        path = DOCS / target
        content = "\n".join(sorted(os.listdir(path))) if path.is_dir() else path.read_text()
        files.append(File.generated(config, as_text(target), content=content))
    return files


def as_text(target):
    """Where the site shows a file or a folder of the repository."""
    return f"source/{target.removeprefix('../').rstrip('/')}.txt" if target.startswith("../") else target


def on_page_markdown(markdown, **_):
    return LINK.sub(lambda link: f"]({as_text(link[1])}", markdown)
