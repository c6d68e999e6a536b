"""Every causal language model of the host, tiny, under old code of each kind.

The oracle is the host without kvcompat, doing the same thing in its own way.
"""

import copy
import functools
import importlib.util
from contextlib import suppress

import numpy as np
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvcompat
from kvcompat.bridge.families import decoders
from kvcompat.history.families import past_of
from kvcompat.history.releases import spell
from kvcompat.host.modules import index_of
from tests.support.models import RELEASE, VOCABULARY, close, generate, padded, tokens

_SIZES = {
    1: "n_group topk_group n_shared_experts first_k_dense_replace mamba_n_groups n_groups",
    2: "num_hidden_layers n_layer n_layers num_layers num_key_value_heads num_experts_per_tok linear_num_key_heads",
    4: "num_attention_heads n_head n_heads attention_heads num_heads num_local_experts num_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads mamba_n_heads sliding_window attention_chunk_size",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_d_state mamba_chunk_size chunk_size",
    16: "head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim",
    48: "intermediate_size ffn_dim ffn_hidden_size n_inner moe_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim max_position_embeddings n_positions max_seq_len",
}
_OFTEN_NONE = "head_dim", "num_key_value_heads", "num_experts_per_tok"
_SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 32},
    "ernie4_5_moe": {"moe_k": 2},
    "lfm2": {"full_attn_idxs": [1], "layer_types": None},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": True}
_KEYWORDS = "cache", "past_key_values", "past_key_value", "layer_past"


def _has_decoder(name):
    module = model_type_to_module_name(name)
    return past_of(module) and importlib.util.find_spec(f"transformers.models.{module}")


NAMES = sorted(filter(_has_decoder, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def _config(name):
    default = vars(transformers.AutoConfig.for_model(name))
    sizes = {
        key: size
        for size, keys in _SIZES.items()
        for key in keys.split()
        if default.get(key, 0) is not None or key in _OFTEN_NONE
    }
    settings = {key: size for key, size in sizes.items() if key in default}
    if "kv_lora_rank" in default:
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    if len(kinds := list(dict.fromkeys(default.get("layer_types") or ()))) == 2:
        settings["layer_types"] = kinds
    return transformers.AutoConfig.for_model(name, **_TOKENS, **(settings | _SPECIAL.get(name, {})))


@functools.lru_cache(maxsize=1)
def build(name):
    """None if these sizes do not make a tiny model that decodes rightly without kvcompat."""
    with suppress(Exception), torch.no_grad():
        config = _config(name)
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(config)
        if sum(it.numel() for it in (*outline.parameters(), *outline.buffers())) > 2e6 or not decoders(outline):
            return None
        model, random = transformers.AutoModelForCausalLM.from_config(config).float().eval(), np.random.RandomState(0)
        for key, weight in model.named_parameters():
            is_scale = weight.dim() == 1 and key.endswith("weight")
            weight.copy_(torch.from_numpy(random.normal(is_scale, 0.15 if weight.dim() > 1 else 0.05, weight.shape)))
        vars(model.generation_config).update(eos_token_id=None, _from_model_config=False)  # or 4.33 makes it anew
        close(_scores(model), _scores(model, use_cache=False))
        return model if _attentions(model) else None
    return None


def _scores(model, **options):
    return torch.stack(generate(model, padded(), 4, return_dict_in_generate=True, output_scores=True, **options).scores)


def _eager(stock):
    model = copy.deepcopy(stock)
    model.set_attn_implementation("eager")
    return model


def _layers(model):
    family, decoder = decoders(model)[0]
    return family.layers(decoder)


def _attentions(model):
    return [module for module in model.modules() if isinstance(module, decoders(model)[0][0].attention_class)]


def _past(model):
    return past_of(decoders(model)[0][0].name)


def _weakened(values, new):
    return torch.cat((values[..., :-new, :], values[..., -new:, :] * -0.5), dim=-2)


def _hidden(args, kwargs):
    return args[0] if args else kwargs["hidden_states"]


def _with_weakened_values(stock):
    """The scores of a model whose attention spoils what it has just stored. None if it never reads that back."""

    def weaken(module, args, kwargs, output):
        cache = next(kwargs[name] for name in _KEYWORDS if name in kwargs)
        owner, place = (cache.layers[index_of(module)], "values") if hasattr(cache, "layers") else (None, None)
        new = _hidden(args, kwargs).shape[1]
        if owner is None or getattr(owner, place, None) is None:
            cache.value_cache[index_of(module)] = _weakened(cache.value_cache[index_of(module)], new)
        else:
            owner.values = _weakened(owner.values, new)

    model = copy.deepcopy(stock)
    for module in _attentions(model):
        module.register_forward_hook(weaken, with_kwargs=True)
    scores = _scores(model)
    return None if torch.allclose(scores, _scores(stock), atol=1e-3) else scores


def _wrapped(stock, wrapper, release):
    model, fed = kvcompat.patch(copy.deepcopy(stock), written_for=spell(min(release, RELEASE))), []
    for module in _attentions(model):
        module.forward = functools.partial(wrapper, module, module.forward, fed)
    scores = _scores(model)
    assert fed[:: len(_attentions(model))] == [10, 1, 1, 1]
    return scores


def current_code(stock):
    """Nothing changes for it, to the bit."""
    wanted = _scores(stock), stock(tokens(6)).logits
    model = kvcompat.patch(copy.deepcopy(stock))
    assert torch.equal(_scores(model), wanted[0])
    assert torch.equal(model(tokens(6)).logits, wanted[1])


def _around_cache(module, stock, fed, *args, **kwargs):
    results, cache = stock(*args, **kwargs), kwargs.get("past_key_value", kwargs.get("layer_past"))
    fed.append(_hidden(args, kwargs).shape[1])
    cache.value_cache[index_of(module)] = _weakened(cache.value_cache[index_of(module)], fed[-1])
    return results


def cache_attention(stock):
    """A wrapper for 4.47, or for the family's first release with a Cache, that edits `value_cache`."""
    if (wanted := _with_weakened_values(stock)) is None:
        return NotImplemented
    return close(_wrapped(stock, _around_cache, max((4, 47), _past(stock).milestones.takes_cache)), wanted)


def _around_pair(module, stock, fed, *args, **kwargs):
    results = stock(*args, **kwargs)
    fed.append(_hidden(args, kwargs).shape[1])

    def weaken(item):
        if isinstance(item, tuple) and len(item) == 2 and all(map(torch.is_tensor, item)):
            return item[0], _weakened(item[1], fed[-1])
        return tuple(map(weaken, item)) if isinstance(item, tuple) else item

    if "BigCode" in type(module).__name__:
        return results[0], torch.cat(weaken(results[1].chunk(2, -1)), -1)  # keys and values side by side
    return weaken(results[0]), *map(weaken, results[1:])


def tuple_attention(stock):
    """A wrapper for 4.33, when attention was eager, that returns other values."""
    if (wanted := _with_weakened_values(_eager(stock))) is None:
        return NotImplemented
    return close(_wrapped(stock, _around_pair, (4, 33)), wanted)


def layer_hook(stock):
    """One that steers `output[0]`, from when layers returned tuples."""

    def steer_any(module, args, output):
        return (output[0] + 0.5, *output[1:]) if isinstance(output, tuple) else output + 0.5

    oracle = copy.deepcopy(stock)
    _layers(oracle)[0].register_forward_hook(steer_any)
    wanted = _scores(oracle)
    model = kvcompat.patch(copy.deepcopy(stock), written_for="4.47")
    _layers(model)[0].register_forward_hook(lambda module, args, output: (output[0] + 0.5, *output[1:]))
    close(_scores(model), wanted)


def own_mask(stock):
    """A replaced `_update_causal_mask`, if the family had one. Padding, the oracle, also reaches biases and states."""
    last = _past(stock).lifetime(lambda facts: "decoder>._update_causal_mask" in facts)
    family = decoders(stock)[0][0]
    is_more_than_a_mask = family.name == "bloom" or (family.shares_cache and last and last.last >= RELEASE)
    if last is None or is_more_than_a_mask or last.first < _past(stock).milestones.takes_cache:
        return NotImplemented
    mask = torch.full((1, 1, 4, 4), torch.finfo(torch.float32).min).triu(1)
    mask[..., 2:, 1] = mask.min()
    wanted = stock(tokens(4), attention_mask=torch.tensor([[1, 0, 1, 1]]), position_ids=torch.arange(4)[None]).logits
    model = kvcompat.patch(copy.deepcopy(stock), written_for=spell(min(max(last.first, (4, 47)), last.last)))
    mask[..., 1, 1] = mask.min()
    decoders(model)[0][1]._update_causal_mask = lambda attention_mask, input_tensor, *others: mask
    return close(model(tokens(4)).logits[:, 2:], wanted[:, 2:])


def attention_weights(stock):
    """`output_attentions` under the default backend."""
    wanted = [
        it
        for it in _eager(stock)(tokens(6), output_attentions=True).attentions or ()
        if it is not None and it.shape[-1] == 6
    ]
    got = kvcompat.patch(copy.deepcopy(stock), written_for="4.47")(tokens(6), output_attentions=True).attentions
    if not wanted:
        return NotImplemented
    return close([it for it in got if it is not None and it.shape[-1] == 6], wanted)


CHECKS = current_code, tuple_attention, cache_attention, layer_hook, own_mask, attention_weights


def outcome(check, stock):
    """ "passed", "refused", or "" where the check does not apply."""
    try:
        with torch.no_grad():
            return "" if check(stock) is NotImplemented else "passed"
    except kvcompat.CompatError:
        return "refused"
    finally:
        kvcompat.uninstall()
