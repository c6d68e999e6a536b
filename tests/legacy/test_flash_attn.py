"""The stand-in for flash_attn, against eager attention, and the helpers through which old code called the real one."""

import importlib
import importlib.metadata
import importlib.util

import pytest
import torch

import kvcompat
from tests.support.models import RELEASE, close, generate, padded, tiny, tokens

needs_backends = pytest.mark.skipif(RELEASE < (4, 37), reason="a model's backend cannot be chosen")


@pytest.fixture
def flash_attn():
    kvcompat.install(emulate_flash_attn=True)
    torch.manual_seed(0)
    return importlib.import_module("flash_attn")


def eager(q, k, v, visible, bias=0, cap=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = ((cap * (scores / cap).tanh() if cap else scores) + bias).masked_fill(~visible, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def states(queries, keys, rows=2):
    return torch.randn(rows, queries, 4, 8), torch.randn(rows, keys, 2, 8), torch.randn(rows, keys, 2, 8)


def band(queries, keys, behind=999, ahead=0):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + ahead).triu(keys - queries - behind)


def test_only_there_while_asked_for():
    kvcompat.install()
    assert importlib.util.find_spec("flash_attn") is None
    kvcompat.install(emulate_flash_attn=True)
    assert importlib.metadata.version("flash-attn") == importlib.import_module("flash_attn").__version__
    kvcompat.uninstall()
    assert importlib.util.find_spec("flash_attn") is None


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (1, 4), (6, 4), (600, 600)])
@pytest.mark.parametrize(
    ("options", "reach"),
    [
        ({}, (999, 999)),
        ({"causal": True}, ()),
        ({"causal": True, "window_size": (2, 2)}, (2,)),
        ({"window_size": (1, 2)}, (1, 2)),
    ],
)
def test_masks(flash_attn, queries, keys, options, reach):
    qkv = states(queries, keys)
    close(flash_attn.flash_attn_func(*qkv, **options), eager(*qkv, band(queries, keys, *reach))[0])


def test_cap_slopes_and_sums(flash_attn):
    qkv, slopes = states(3, 7), torch.rand(4)
    bias = -slopes[:, None, None] * (torch.arange(4, 7)[:, None] - torch.arange(7)).abs()
    got = flash_attn.flash_attn_func(*qkv, causal=True, softcap=0.5, alibi_slopes=slopes, return_attn_probs=True)
    close(got[:2], eager(*qkv, band(3, 7), bias, cap=0.5))


def test_padded_batch_packed_and_its_gradient(flash_attn):
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.flash_attn_interface import flash_attn_unpadded_qkvpacked_func

    with torch.enable_grad():
        qkv, mask = torch.randn(2, 5, 3, 4, 8, requires_grad=True), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
        run, places, bounds, longest = unpad_input(qkv, mask)
        got = pad_input(flash_attn_unpadded_qkvpacked_func(run, bounds, longest, 0.0, causal=True), places, 2, 5)
        wanted = torch.zeros_like(got)
        wanted[:1], wanted[1:, 2:] = (
            eager(*it.unbind(2), band(*[it.shape[1]] * 2))[0] for it in (qkv[:1], qkv[1:, 2:])
        )
        close(got, wanted)
        close(*(torch.autograd.grad(it.square().sum(), qkv) for it in (got, wanted)))


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_cache_that_it_fills_and_rotates(flash_attn, is_interleaved):
    (q, k, v), (_, keys, values), held = states(2, 2), states(1, 9), [3, 6]
    angles = torch.rand(9, 4)

    def turned(x, start):
        pairs = x.unflatten(-1, (4, 2)) if is_interleaved else x.unflatten(-1, (2, 4)).mT
        turns = torch.polar(torch.ones(2, 1, 4), angles[start : start + 2, None])
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
        return (pairs if is_interleaved else pairs.mT).flatten(-2)

    options = {"cache_seqlens": torch.tensor(held), "causal": True, "rotary_interleaved": is_interleaved}
    got = flash_attn.flash_attn_with_kvcache(q, keys, values, k, v, angles.cos(), angles.sin(), **options)
    for row, start in enumerate(held):
        close(keys[row, start : start + 2], turned(k[row], start))
        seen = (x[row, None, : start + 2] for x in (keys, values))
        close(got[row], eager(turned(q[row], start)[None], *seen, band(2, start + 2))[0][0])


@needs_backends
def test_stock_model_runs_on_it(flash_attn):
    options = {"return_dict_in_generate": True, "output_scores": True}
    model = tiny(backend="flash_attention_2")
    assert model.config._attn_implementation == "flash_attention_2"
    close(generate(model, padded(), **options).scores, generate(tiny(backend="eager"), padded(), **options).scores)


@needs_backends
def test_old_window_is_one_token_wider(flash_attn):
    kvcompat.install("4.37")
    wanted = tiny("mistral", backend="eager", sliding_window=5)(tokens(9)).logits
    close(tiny("mistral", backend="flash_attention_2", sliding_window=4)(tokens(9)).logits, wanted)


@needs_backends
def test_replaced_helper_is_called(flash_attn, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaFlashAttention2

    def nothing(self, queries, keys, values, attention_mask, query_length, dropout=0.0):
        return torch.zeros_like(queries)

    kvcompat.install("4.37")
    silent = tiny()
    for layer in silent.model.layers:
        layer.self_attn.v_proj.weight.zero_()
    monkeypatch.setattr(LlamaFlashAttention2, "_flash_attention_forward", nothing, raising=False)
    close(tiny(backend="flash_attention_2")(tokens(5)).logits, silent(tokens(5)).logits)


@needs_backends
def test_upad_input(flash_attn):
    from transformers.models.llama.modeling_llama import LlamaFlashAttention2

    (q, k, v), mask = states(5, 5), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    queries, keys, _, _, bounds, longest = LlamaFlashAttention2(tiny().config, 0)._upad_input(q, k, v, mask, 5)
    assert torch.equal(queries, q[mask.bool()])
    assert torch.equal(keys, k[mask.bool()])
    assert ([it.tolist() for it in bounds], longest) == ([[0, 5, 8]] * 2, (5, 5))


@pytest.mark.skipif(RELEASE < (4, 43), reason="it was a method")
def test_function_with_no_model_loaded(flash_attn):
    from transformers.modeling_flash_attention_utils import _flash_attention_forward

    qkv = states(5, 5)
    close(_flash_attention_forward(*qkv, None, 5, is_causal=True), eager(*qkv, band(5, 5))[0])
