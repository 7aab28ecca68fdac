"""Dust is searched for on the device."""

from dataclasses import replace

import pytest

from pipeline.inverse.estimators.dust import find_dust
from tests.inverse.test_dust import SOFT_CAT, UNKNOWN, dust, film, grainy, marked, stored


@pytest.mark.parametrize("infrared", [False, True])
def test_the_device_finds_the_same_dust(cuda, infrared):
    dusty, known = film(dust(SOFT_CAT.shape[1:]), 0.1, clean=SOFT_CAT)
    y, known = stored(grainy(dusty)), known if infrared else UNKNOWN
    here, there = (marked(find_dust(y, each)) for each in (known, replace(known, device=cuda)))
    assert (here != there).sum() < 0.02 * here.sum()
