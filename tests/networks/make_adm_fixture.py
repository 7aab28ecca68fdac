"""Record what deepinv's ADM, an independent implementation, saves and computes.

    pip install --no-deps --target /tmp/peer deepinv==0.5.0
    python -m tests.networks.make_adm_fixture /tmp/peer

For each network, adm_fixture.safetensors holds an input and deepinv's output, and in its metadata the names and shapes
of deepinv's state dict. The weights come from a seed.
"""

import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.networks.seeded_weights import seeded_weights

FIXTURE = Path(__file__).with_name("adm_fixture.safetensors")
SMALL = {
    "model_channels = 128": "model_channels = 32",
    "channel_mult = (1, 1, 2, 2, 4, 4)": "channel_mult = (1, 2)",
    'attention_resolutions = "16"': 'attention_resolutions = "128"',
}
# deepinv writes its sizes into the constructor, so they are changed in the text. "ffhq" is the class as it is.
NETWORKS = {
    "ffhq": {},
    "four_heads": SMALL | {"num_head_channels = 64": "num_head_channels = 16"},
    "new_order": SMALL
    | {
        "num_head_channels = 64": "num_head_channels = 32",
        "use_new_attention_order = False": "use_new_attention_order = True",
    },
    "improved_ddpm": SMALL
    | {
        "num_res_blocks = 1": "num_res_blocks = 2",
        'attention_resolutions = "16"': 'attention_resolutions = "128,256"',
        "num_head_channels = 64": "num_head_channels = -1",
        "use_scale_shift_norm = True": "use_scale_shift_norm = False",
        "resblock_updown = True": "resblock_updown = False",
        "out_channels = 6 if out_channels == 3 else out_channels": "pass",
    },
}


def peer_network(session, changes):
    """Only deepinv's ADM module is run: the package itself needs torchvision."""
    text = Path(session, "deepinv/models/diffunet.py").read_text()
    own_imports = {
        "from .utils import get_weights_url, conv_nd, avgpool_nd, load_state_dict_from_url": "",
        "from .base import Denoiser": "",
    }
    for old, new in (own_imports | changes).items():
        assert old in text, old
        text = text.replace(old, new, 1)
    module = types.ModuleType("diffunet")
    module.Denoiser = torch.nn.Module
    module.conv_nd = lambda dims: getattr(torch.nn, f"Conv{dims}d")
    module.avgpool_nd = lambda dims: getattr(torch.nn, f"AvgPool{dims}d")
    exec(text, vars(module))
    return module.DiffUNet(pretrained=None).eval()


@torch.no_grad()
def main(session):
    torch.manual_seed(0)
    tensors, layouts = {}, {}
    for name, changes in NETWORKS.items():
        network = peer_network(session, changes)
        shapes = {key: list(value.shape) for key, value in network.state_dict().items()}
        network.load_state_dict(seeded_weights(shapes))
        x = torch.randn((1, 3, 32, 64) if name == "ffhq" else (2, 3, 8, 12))
        index = torch.tensor([417, 3])[: len(x)]
        output = network.forward_diffusion(x, index)
        tensors |= {f"{name}.x": x, f"{name}.index": index, f"{name}.output": output}
        layouts[name] = json.dumps(shapes, separators=(",", ":"))
    save_file(tensors, FIXTURE, layouts)


if __name__ == "__main__":
    main(sys.argv[1])
