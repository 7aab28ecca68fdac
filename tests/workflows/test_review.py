"""Reviewing an archive in a real browser, and applying the marks that were saved there."""

import shlex

import numpy as np
import pytest
from PIL import Image

from pipeline.cli import main
from tests.review_support import CHROMIUM, Reviewer, chromium
from tests.support import photograph, psnr, with_noise

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]

NOISY = with_noise(photograph(64, 80), 20)
LEFT, WEAKER, SHARPER, UNMARKED = "=left, 'alone' #1.png", "box/weaker [1].tif", "sharper é.png", "box/weaker 1.tif"


def test_marks_saved_in_the_browser_redo_just_those_files_and_can_be_undone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output, names = tmp_path / "restored", [LEFT, WEAKER, SHARPER, UNMARKED]
    (tmp_path / "my scans" / "box").mkdir(parents=True)
    for name in names:
        Image.fromarray(NOISY).save(tmp_path / "my scans" / name)

    def copies():
        return {name: np.asarray(Image.open(output / "images" / f"{name}.png")) for name in names}

    def apply_marks():
        reviewer.save(tmp_path / "overrides.csv")
        assert main(shlex.split(reviewer.text("#command"))[1:]) == 0
        reviewer.open(output)
        assert reviewer.text("#pending") == ""
        return copies()

    def difference(words):
        reviewer.search(words)
        reviewer.press("Enter", "a", "d")
        level = reviewer.seen()[200:300, 500:700].mean()
        assert "cannot" not in reviewer.text("#notice")
        reviewer.press("Escape")
        return level

    assert main(["restore", "input=my scans", "output=restored"]) == 0
    first = copies()
    with chromium() as browser:
        reviewer = Reviewer(browser.new_context())
        reviewer.open(output)
        assert sorted(reviewer.shown()) == sorted(names)
        assert difference("left") > 50
        reviewer.press("l")
        assert difference("[1]") > 50
        reviewer.redo(strength="0.5")
        reviewer.search("sharper")
        reviewer.redo(other="operator=blur operator.sigma=0.8")
        second = apply_marks()
        assert np.array_equal(second[LEFT], NOISY)
        assert psnr(second[WEAKER], NOISY) > psnr(first[WEAKER], NOISY) + 1
        assert not np.array_equal(second[SHARPER], first[SHARPER])
        assert np.array_equal(second[UNMARKED], first[UNMARKED])
        assert reviewer.shown()[-1] == LEFT
        assert difference("left") == 0

        reviewer.press("j")
        # The dialog starts from the correction in force, which the job must take back as the page was given it.
        reviewer.search("sharper")
        reviewer.press("r", "2", "Enter")
        third = apply_marks()
        assert np.array_equal(third[LEFT], first[LEFT])
        assert np.array_equal(third[WEAKER], second[WEAKER])
        reviewer.search("sharper")
        reviewer.press("Enter")
        assert "blur" in reviewer.text("#facts")
        assert reviewer.faults == []
