"""Checks that a job's outputs and MLflow's files go to storage that outlasts the job."""

import os

from pipeline.data.storage.location import Location
from pipeline.errors import Refused


def submitted() -> bool:
    """Whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def _temporary(location: Location) -> bool:
    here = Location.parse(".", "")
    return submitted() and "working_dir_files" in here.path and here.holds(location)


def persistent_path(text: str, key: str) -> Location:
    """A place for results, which must outlive the job."""
    location = Location.parse(text, key)
    if _temporary(location):
        raise Refused(
            f"{key} is {text}, in a submitted job's working directory, which Ray deletes. "
            "Give an absolute path that every node sees, or a URI such as s3://bucket/folder."
        )
    if not location.scheme:
        nearest = location
        while not nearest.exists():
            nearest = nearest.parent
        if nearest.is_file() or not os.access(nearest.path, os.W_OK):
            why = "is a file" if nearest.is_file() else "cannot be written to"
            raise Refused(f"{key} is {text}, but {nearest} {why}. Give a folder that you may write to.")
    return location


def _home() -> str:
    return os.environ.get("SCOREPIPE_HOME") or ".scorepipe"


def has_home() -> bool:
    return not _temporary(Location.parse(_home(), "SCOREPIPE_HOME"))


def can_track() -> bool:
    """Whether there is an MLflow, or a place to make one."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or has_home()


def home(instead: str) -> Location:
    """The default place for MLflow and checkpoints. `instead` tells the user what to set where there is none."""
    if not has_home():
        raise Refused(
            f"SCOREPIPE_HOME is {_home()}, in a submitted job's working directory, which Ray deletes. {instead}."
        )
    return persistent_path(_home(), "SCOREPIPE_HOME")
