import re
import shlex

import numpy as np
import pytest
from PIL import Image
from skimage import data

from pipeline.cli import main
from tests.support import ROOT, psnr


@pytest.mark.slow
def test_the_tutorial_runs_as_printed_and_its_results_are_as_it_says(cluster, inline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCOREPIPE_HOME")
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(text, {})
        else:
            program, *arguments = shlex.split(text)
            assert (program, main(arguments)) == ("scorepipe", 0)
    files = ["scans/coffee.png", *(f"{name}/images/coffee.png.png" for name in ("gentler", "by-mine", "restored"))]
    noisy, gentler, mine, builtin = (psnr(np.asarray(Image.open(each)), data.coffee()[:256, 128:384]) for each in files)
    assert noisy < gentler < builtin
    assert noisy + 6 < mine < builtin
