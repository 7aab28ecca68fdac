"""Tables on SeaweedFS's S3, where a folder is only a prefix."""

import pytest

from pipeline.data.datasets.tables import find_tables
from pipeline.data.storage.listing import list_input
from pipeline.errors import Refused
from tests.data.test_object_store import _s3, s3  # noqa: F401
from tests.data.test_tables import add, header, log, measured, remove
from tests.support import snapshot

pytestmark = pytest.mark.slow


def test_table_above_the_input_is_found(tmp_path):
    for name in ("delta/box=1/kept", "delta/box=1/withdrawn", "hive/site=a%20b/000000_0", "iceberg/data/0.parquet"):
        measured(tmp_path / name, "a")
    log(tmp_path / "delta", 0, *header(box="long"), add("box=1/kept", box="1"), add("box=1/withdrawn", box="1"))
    log(tmp_path / "delta", 1, remove("box=1/withdrawn"))
    for name, content in (snapshot(tmp_path) | {"iceberg/metadata/v1.metadata.json": b"{}"}).items():
        (s3("lake") / str(name)).write(content)

    def found(path):
        return find_tables(list_input(s3(f"lake/{path}")), needed=lambda file: True).files

    assert found("delta/box=1") == {"kept": {"box": "1"}}
    assert found("hive") == {"site=a%20b/000000_0": {"site": "a b"}}
    with pytest.raises(Refused, match="Iceberg"):
        found("iceberg/data")
