"""`torch.compile` on stock and on bridged models."""

import pytest
import torch

from tests.support.models import RELEASE, close, fed, tiny, tokens


@pytest.mark.skipif(RELEASE < (4, 57), reason="earlier releases do not compile whole")
def test_stock_model_still_compiles_whole(installed):
    model = tiny()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(tokens(5), use_cache=False).logits, model(tokens(5), use_cache=False).logits)


def test_compiled_old_attention_runs(heavy):
    wanted = heavy(tokens(10))
    got = torch.compile(heavy, backend="eager")(tokens(10))
    close((got.logits, got.past_key_values[2]), (wanted.logits, wanted.past_key_values[2]))
    assert fed(heavy) == [10, 10]
