"""Old methods in everyday use. `python -m tests.support.scenarios`, on transformers 4.33.0, records what they give."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tests.support.models import fed, generate, old_code, padded, tiny, tokens
from tests.support.old_helpers import HELPERS, measure

OWN_RELEASE = "4.33.0"
RECORDING = Path(__file__).parent / "recordings" / "tuples.json"


class Method(NamedTuple):
    fixture: str
    family: str
    settings: dict | None = None
    options: dict | None = None

    def build(self, family=None):
        model = tiny(family or self.family, **(self.settings or {}))
        return old_code(self.fixture).convert(model, **(self.options or {}))


_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
_ALIBI = {"alibi": True, "multi_query": False, "parallel_attn": False}
_DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 12}
_LINEAR = {"rope_scaling": {"type": "linear", "factor": 2.0}}
METHODS = {
    "heavy_hitter": Method("heavy_hitter", "llama"),
    "shift": Method("position_shift", "llama"),
    "shift_neox": Method("position_shift", "gpt_neox"),
    "shift_falcon": Method("position_shift", "falcon"),
    "top_keys_opt": Method("top_keys", "opt"),
    "top_keys_gpt2": Method("top_keys", "gpt2"),
}
VARIANTS = {
    "heavy_hitter_first_layer": Method("heavy_hitter", "llama", options={"layers": [0]}),
    "heavy_hitter_middle_layer": Method("heavy_hitter", "llama", options={"layers": [1]}),
    "heavy_hitter_linear": Method("heavy_hitter", "llama", _LINEAR),
    "heavy_hitter_dynamic": Method("heavy_hitter", "llama", _DYNAMIC),
    "shift_linear": Method("position_shift", "llama", _LINEAR),
    "shift_dynamic": Method("position_shift", "llama", _DYNAMIC),
    "shift_neox_dynamic": Method("position_shift", "gpt_neox", _DYNAMIC),
    "shift_falcon_new": Method("position_shift", "falcon", _NEW_FALCON),
    "shift_falcon_alibi": Method("position_shift", "falcon", _ALIBI),
    "after_stock": Method("after_stock", "llama"),
    "after_stock_neox": Method("after_stock", "gpt_neox"),
    "after_stock_opt": Method("after_stock", "opt"),
    "after_stock_gpt2": Method("after_stock", "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "after_stock_gpt2_upcast": Method("after_stock", "gpt2", {"reorder_and_upcast_attn": True}),
    "after_stock_falcon": Method("after_stock", "falcon"),
    "after_stock_falcon_alibi": Method("after_stock", "falcon", _ALIBI),
}


def _generated(model, ids, **options):
    out = generate(model, ids, return_dict_in_generate=True, output_scores=True, **options)
    return {"tokens": out.sequences.tolist(), "numbers": torch.stack(out.scores).amax(-1)}


def greedy(model):
    return _generated(model, tokens(10))


def left_padded(model):
    return _generated(model, padded())


def beams(model):
    return {"tokens": generate(model, padded(), num_beams=3, num_return_sequences=2).tolist()}


def sampling(model):
    torch.manual_seed(0)
    return _generated(model, tokens(10), do_sample=True, top_k=20, temperature=2.0)


def uncached(model):
    model.config.use_cache = False  # GPT-NeoX's generate did not pass the argument on
    return {"tokens": generate(model, tokens(10), count=3, use_cache=False).tolist()}


def embeddings(model):
    first = model(inputs_embeds=model.get_input_embeddings()(tokens(10)), use_cache=True)
    return {"numbers": model(tokens(1, 1), past_key_values=first.past_key_values).logits[..., :8]}


def generate_from_embeddings(model):
    given = {"inputs_embeds": model.get_input_embeddings()(tokens(10)), "attention_mask": torch.ones(1, 10).long()}
    return {"tokens": model.generate(**given, max_new_tokens=6, pad_token_id=0)[:, -6:].tolist()}


def loop(model, between=lambda past: past):
    """With neither mask nor positions, positions follow the stored length."""
    step, past, made, lengths, numbers = tokens(10), None, [], [], []
    for _ in range(6):
        logits, past = model(step, past_key_values=past, use_cache=True, return_dict=False)
        lengths.append([k.shape[2] for k, _ in past])
        step, past = logits[:, -1:].argmax(-1), between(past)
        made.append(int(step))
        numbers.append(logits[0, -1].max())
    return {"tokens": made, "lengths": lengths, "numbers": torch.stack(numbers)}


def caller_evicts(model):
    return loop(model, old_code("position_shift").keep_sinks_and_window)


def attentions(model):
    out = model(padded(5), attention_mask=(padded(5) != 0).long(), output_attentions=True, output_hidden_states=True)
    return {"lengths": [len(out.attentions), len(out.hidden_states)], "numbers": out.attentions[-1][:, 0]}


def head_mask(model):
    heads = torch.tensor([[1.0, 0.0, 1.0, 0.5], [0.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 0.0]])
    return {"numbers": model.base_model(tokens(4), head_mask=heads).last_hidden_state[..., :4]}


@torch.enable_grad()
def checkpointed_backward(model):
    model.train().gradient_checkpointing_enable()
    ids = padded()
    model(ids, attention_mask=(ids != 0).long(), use_cache=False).logits.square().mean().backward()
    return {"numbers": model.get_input_embeddings().weight.grad.norm(dim=1)[1:]}


_EVERYDAY = greedy, left_padded, beams, sampling, uncached, embeddings, loop, attentions, checkpointed_backward
CASES = {
    f"{name}-{scenario.__name__}": ({**METHODS, **VARIANTS}[name], scenario)
    for names, scenarios in (
        (METHODS, _EVERYDAY),
        (VARIANTS, (left_padded,)),
        (["heavy_hitter", "shift_neox", "top_keys_opt", "top_keys_gpt2"], (generate_from_embeddings,)),
        (["shift", "shift_neox", "shift_falcon", "top_keys_opt", "top_keys_gpt2"], (caller_evicts,)),
        (["heavy_hitter_middle_layer"], (loop, attentions, beams)),
        (["after_stock_neox", "after_stock_opt", "after_stock_gpt2", "after_stock_falcon_alibi"], (head_mask,)),
    )
    for name in names
    for scenario in scenarios
}


def observe(model, scenario):
    with torch.no_grad():
        result = scenario(model)
    if "numbers" in result:
        result["numbers"] = [round(number, 5) for number in result["numbers"].flatten().tolist()]
    return {**result, "fed": fed(model)}


if __name__ == "__main__":
    if transformers.__version__ != OWN_RELEASE:
        raise SystemExit(f"Record on transformers {OWN_RELEASE}, not {transformers.__version__}.")
    results = {name: observe(method.build(), scenario) for name, (method, scenario) in CASES.items()}
    results |= {helper: measure(helper) for helper in HELPERS}
    lines = (f'  "{name}": {json.dumps(result)}' for name, result in results.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
