"""What users saved with an earlier kvcompat still opens."""

import io
import json
import lzma

import pytest
import torch
import transformers

from tests.bridge import eras
from tests.bridge.models import HERE, generate, old_code, padded, recompute, tiny, tokens
from tests.bridge.test_recorded import check, compare

MODELS = HERE / "stored" / f"models-0.3-on-{transformers.__version__}.pt.xz"


@pytest.mark.skipif(not MODELS.exists(), reason="a pickled model opens only on the transformers that wrote it")
def test_whole_models_of_0_3(installed):
    """Each was patched, and had generated with and without beams, so that it carries its links."""
    for fixture in ("heavy_hitter", "position_shift", "tuple_outer"):
        old_code(fixture)
    models = torch.load(io.BytesIO(lzma.decompress(MODELS.read_bytes())), weights_only=False)
    for name in ("heavy_hitter", "shift_neox", "shift_falcon"):
        check(models[name], f"{name}-left_padded")
    assert generate(models["stock"], tokens(8), 4).equal(recompute(tiny(), tokens(8), 4))
    recorded = json.loads(eras.METHODS["tuple layer"].recording.read_text())
    compare(eras.observe(models["tuple layer"], eras.left_padded), recorded["tuple layer/llama/left_padded"])
    assert generate(models["stock"], padded(), num_beams=2).equal(generate(tiny(), padded(), num_beams=2))
