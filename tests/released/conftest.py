"""The released commit's results were made with the weights that are now builtin:photo@1."""

import pytest

from pipeline.networks import loading


@pytest.fixture(autouse=True)
def _photo_as_released(monkeypatch):
    monkeypatch.setitem(loading._BUILT_IN, loading.PHOTO, loading._BUILT_IN[loading.FIRST_PHOTO])
