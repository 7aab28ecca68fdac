import io

import pytest
import torch

from pipeline.networks.checkpoints.state_dict import read_state_dict


@pytest.mark.parametrize("zipped", [True, False])
def test_both_of_torchs_formats_load_with_parameters_tied_weights_and_views(zipped):
    weights = torch.nn.Conv2d(64, 64, 3).state_dict(keep_vars=True)
    weights |= {"tied": weights["weight"], "view": weights["bias"].detach()[::2], "half": torch.ones(3).bfloat16()}
    torch.save(weights, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_state_dict(file.getvalue(), "model.pt"), weights, rtol=0, atol=0)
