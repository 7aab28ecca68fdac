"""Where MLflow keeps its records when no server does."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from sqlalchemy import make_url

from pipeline.errors import Refused
from pipeline.runtime.places import home, persistent_path

_SQLITE = "sqlite:///"


def default_tracking_uri() -> str:
    folder = home("Set MLFLOW_TRACKING_URI to an MLflow server")
    if folder.scheme:
        raise Refused(f"SCOREPIPE_HOME is {folder}, where SQLite cannot live. Set MLFLOW_TRACKING_URI as well.")
    database = Path(folder.path, "mlflow.db")
    if not database.exists() and _is_misplaced(database):
        return f"{_SQLITE}{database}"
    return _SQLITE + str(database).replace("%", quote("%")).replace("?", quote("?"))


def _is_misplaced(database: Path) -> bool:
    """Whether version 0.1.0 put this database elsewhere, by reading a % or a ? in its path as part of the URI."""
    elsewhere = Path(make_url(f"{_SQLITE}{database}").database or "")
    artifacts = Path(str(database).partition("?")[0]).with_name("artifacts").as_uri()
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{elsewhere.as_uri()}?mode=ro", uri=True)) as connection:
        return bool(connection.execute("SELECT 1 FROM experiments WHERE artifact_location = ?", [artifacts]).fetchone())
    return False


def local_database(uri: str, variable: str) -> Path | None:
    """The file that a SQLite URI names, and None for a server. A folder is refused."""
    if uri.startswith(_SQLITE):
        database = Path(make_url(uri).database or "").absolute()
        persistent_path(str(database.parent), f"the folder of {variable}")
        return database
    if urlsplit(uri).scheme in ("", "file") and uri not in ("databricks", "databricks-uc"):
        raise Refused(f"{variable} is {uri}, a folder, which has no registry. Use http://… or sqlite:///….")
    return None
