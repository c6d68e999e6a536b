"""What the caches refuse, and that a refusal costs nothing."""

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.sink import SinkCache
from tests.support.eviction import each_kind, feed, scaling
from tests.support.models import FAMILIES, RELEASE, close, config_for, generate, old_code, tiny, tokens

IDS = tokens(14)


@pytest.mark.parametrize(
    ("kind", "sizes", "named"),
    [
        (SinkCache, (4, 4), "window_length"),
        (SinkCache, (8.0, 2), "window_length"),
        (SinkCache, (8, -1), "num_sink_tokens"),
        (SinkCache, (8, True), "num_sink_tokens"),
        (H2OCache, (0.2, 8), "heavy_size"),
        (H2OCache, (4, None), "recent_size"),
        (H2OCache, (0, 0), r"heavy_size \+ recent_size"),
    ],
)
def test_bad_sizes(kind, sizes, named):
    with pytest.raises(CompatError, match=named):
        kind(*sizes)


UNFIT = [("gpt2", {}, "rotary"), ("opt", {}, "rotary"), ("falcon", {"alibi": True}, "ALiBi")]
UNFIT += [("llama", scaling("dynamic"), "dynamic")]


@pytest.mark.parametrize(("family", "settings", "named"), UNFIT)
def test_positions_that_cannot_be_moved(family, settings, named):
    model = kvcompat.patch(tiny(family, **settings))
    for cache in (SinkCache(8, 2), H2OCache(3, 4, rolling=True)):
        with pytest.raises(CompatError, match=named):
            model(IDS, past_key_values=cache)
        assert cache.seen == 0
    with pytest.raises(CompatError, match=named):
        SinkCache(8, 2, model.config)


@pytest.mark.skipif("mistral" not in FAMILIES, reason="it came in 4.34")
def test_a_window_wider_than_the_models():
    with pytest.raises(CompatError, match="sliding_window of 6"):
        SinkCache(8, 2, config_for("mistral", sliding_window=6))


@pytest.mark.skipif(RELEASE >= (5, 0), reason="GPT-Neo may use the registry")
def test_a_family_with_no_registry_and_unknown_projections():
    sizes = {"vocab_size": 61, "hidden_size": 32, "num_layers": 1, "num_heads": 4, "attention_types": [[["global"], 1]]}
    model = kvcompat.patch(transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(**sizes)).eval())
    for cache in (SinkCache(8, 2), H2OCache(3, 4)):
        with pytest.raises(CompatError, match="how a gpt_neo model attends"):
            model(IDS, past_key_values=cache)


@pytest.mark.parametrize("is_installed", [False, True])
def test_h2o_needs_patch(is_installed):
    if is_installed:
        kvcompat.install()
    with pytest.raises(CompatError, match=r"kvcompat\.patch"):
        tiny()(IDS, past_key_values=H2OCache(3, 4))
    if is_installed or RELEASE >= (4, 36):
        with pytest.raises(CompatError, match=r"kvcompat\.patch"):
            generate(tiny(), IDS, past_key_values=H2OCache(3, 4))


def test_an_override_that_would_not_run():
    model = kvcompat.patch(tiny())

    class Unturned(transformers.SinkCache):
        def _apply_key_rotary_pos_emb(self, key_states, cos, sin):
            return key_states

    with pytest.raises(CompatError, match="Unturned overrides _apply_key_rotary_pos_emb"):
        model(IDS, past_key_values=Unturned(8, 2))


def test_more_tokens_than_learned_positions():
    with pytest.raises(CompatError, match="learned 64 positions"):
        kvcompat.patch(tiny("gpt2"))(tokens(65), past_key_values=H2OCache(3, 4))


def test_the_users_own_attention():
    kvcompat.install()
    model = kvcompat.patch(old_code("position_shift").convert(tiny()))
    with pytest.raises(CompatError, match="llama_forward changes how this model attends"):
        model(IDS, past_key_values=SinkCache(8, 2))


def test_the_users_own_rotation(monkeypatch):
    model = kvcompat.patch(tiny())

    def unrotated(q, k, *args, **kwargs):
        return q, k

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", unrotated)
    with pytest.raises(CompatError, match="unrotated"):
        model(IDS, past_key_values=H2OCache(3, 4))
    monkeypatch.undo()


@each_kind
def test_a_refused_call_changes_nothing(make):
    model, cache, token = kvcompat.patch(tiny()), make(), IDS[:, 12:13]
    wanted = feed(model, make(), IDS, (12, 2))[:, 12:]
    feed(model, cache, IDS[:, :12], 12)
    for named, ids, options in [
        ("mask of padding", token, {"attention_mask": torch.zeros(1, 1, 1, 13)}),
        ("mask of padding", token, {"attention_mask": torch.ones(1, 14)}),
        ("other padding", token, {"attention_mask": (torch.arange(13) > 0)[None]}),
        ("output_attentions", token, {"output_attentions": True}),
        ("use_cache=False", token, {"use_cache": False}),
        ("given 2 rows", token.repeat(2, 1), {}),
    ]:
        with pytest.raises(CompatError, match=named):
            model(ids, past_key_values=cache, **options)
    with pytest.raises(CompatError, match="other settings, heads, dtype"):
        kvcompat.patch(tiny(num_key_value_heads=4))(token, past_key_values=cache)
    with pytest.raises(IndexError):
        model(token + 1000, past_key_values=cache)
    close(feed(model, cache, IDS[:, 12:], 2), wanted)


@each_kind
def test_a_call_that_was_cut_short(make):
    model, cache = kvcompat.patch(tiny()), make()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS, past_key_values=cache)
    with pytest.raises(CompatError, match="before all layers"):
        model(IDS, past_key_values=cache)


@pytest.mark.skipif(not (4, 41) <= RELEASE < (4, 53), reason="the host has no SinkCache that its Llama keeps")
def test_a_cache_that_the_hosts_own_class_has_filled():
    model, cache = tiny(), transformers.SinkCache(8, 2)
    model(IDS[:, :4], past_key_values=cache)
    with pytest.raises(CompatError, match="before patch"):
        kvcompat.patch(model)(IDS[:, 4:], past_key_values=cache)
