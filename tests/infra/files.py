"""The files of infra/, read."""

import yaml

from tests.support import ROOT

INFRA = ROOT / "infra"
DOCKERFILE = (INFRA / "Dockerfile").read_text()
COMPOSE = yaml.safe_load((INFRA / "compose.yaml").read_text())
CRON_LINE, RESTORE_CRON_LINE = [
    line for line in (INFRA / "crontab").read_text().splitlines() if not line.startswith("#")
]
OBJECTS = [each for path in sorted(INFRA.glob("kubernetes/*.yaml")) for each in yaml.safe_load_all(path.read_text())]


def objects(kind):
    return {each["metadata"]["name"]: each for each in OBJECTS if each["kind"] == kind}


def under(key, tree):
    """Every value of this key, at any depth."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from [value] if name == key else under(key, value)
    elif isinstance(tree, list):
        for item in tree:
            yield from under(key, item)
