"""Gradient checkpointing around old attention."""

import copy

import pytest
import torch

from tests.support.models import (
    RELEASE,
    close,
    fed,
    padded,
    tiny,
    tokens,
)


@pytest.mark.skipif(RELEASE < (4, 35), reason="these releases replay every layer with the last layer's prefix")
@pytest.mark.parametrize("reentrant", [True, False])
@torch.enable_grad()
def test_checkpointing_with_a_prefix_and_two_passes(reentrant, shifted):
    def gradient(model):
        past = [(k.detach(), v.detach()) for k, v in model.eval()(tokens(4, 3, rows=2)).past_key_values]
        model.train().zero_grad()
        mask = torch.cat([torch.ones(2, 4).long(), (padded() != 0).long()], dim=1)
        with_prefix = model(padded(), attention_mask=mask, past_key_values=past, use_cache=False).logits
        (with_prefix.square().mean() + model(tokens(5), use_cache=False).logits.square().mean()).backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    wanted = gradient(copy.deepcopy(shifted))
    shifted.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(gradient(shifted), wanted)
    assert sorted(fed(shifted)) == [4, 5, 5, 10, 10]


@torch.enable_grad()
def test_someone_elses_checkpointing(shifted):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    layer_class = type(shifted.model.layers[0])
    apply_activation_checkpointing(shifted, check_fn=lambda module: isinstance(module, layer_class))
    real = padded() != 0
    gradients = []
    for model in (shifted, tiny()):
        model(padded(), attention_mask=real.long(), use_cache=False).logits[real].square().mean().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    close(*gradients)
    assert fed(shifted) == [10, 10]
