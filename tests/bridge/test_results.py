"""What a bridged model returns, directly and through its usual callers."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import kvcompat
from tests.support.models import (
    FAMILIES,
    LAYERS,
    VOCABULARY,
    close,
    fed,
    generate,
    old_code,
    padded,
    recompute,
    tiny,
    tokens,
)
from tests.support.recorded import EXPECTED


def test_bfloat16_matches_eager_attention(installed):
    wanted = tiny(backend="eager", rope_theta=1.0).bfloat16()  # a base whose frequencies survive the cast
    model = old_code("position_shift").convert(tiny(rope_theta=1.0)).bfloat16()
    out = model(tokens(8))
    assert (out.logits.dtype, out.past_key_values[0][0].dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(model(tokens(1)).logits, wanted(tokens(1)).logits.float())
    torch.testing.assert_close(out.logits, wanted(tokens(8)).logits.float(), atol=0.1, rtol=0)
    assert generate(model, padded()).shape == (2, 16)
    assert fed(model) == [8, 1, 10, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_model_gives_attention_weights_on_any_backend(family):
    wanted = tiny(family, backend="eager")(tokens(5), output_attentions=True)
    got = kvcompat.patch(tiny(family))(tokens(5), output_attentions=True)
    close((got.attentions, got.logits), (wanted.attentions, wanted.logits))


def test_tuple_results_keep_their_old_order(shifted):
    ids = tokens(5)
    options = {"output_attentions": True, "output_hidden_states": True, "return_dict": False}
    loss, logits, past, hidden, weights = shifted(ids, labels=ids, **options)
    assert (loss.dim(), logits.shape[-1], past[0][0].shape) == (0, VOCABULARY, (1, 2, 5, 8))
    assert (len(hidden), weights[0].shape) == (LAYERS + 1, (1, 4, 5, 5))


def test_pipeline(heavy):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    pipeline = transformers.pipeline("text-generation", model=heavy, tokenizer=tokenizer)
    (result,) = pipeline(tokenizer.decode(tokens(10)[0]), max_new_tokens=6, do_sample=False, return_tensors=True)
    assert [result["generated_token_ids"]] == EXPECTED["heavy_hitter-greedy"]["tokens"]


def test_drafting_with_old_attention(shifted):
    ids = tokens(5).repeat(1, 3)
    wanted = recompute(tiny(), ids, 8)
    assert torch.equal(generate(shifted, ids, 8, assistant_model=tiny(rope_theta=50.0), eos_token_id=2), wanted)
    assert 1 < max(fed(shifted)[1:]) < 15 == fed(shifted)[0]
