"""Methods in each convention since the tuple one. `python -m tests.support.conventions` records those of the host."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tests.support.models import fed, generate, old_code, padded, tiny, tokens

_LLAMAS = "llama", "mistral", "qwen2", "phi3"
_ALL = *_LLAMAS, "gpt_neox", "opt", "gpt2", "falcon"


class Method(NamedTuple):
    release: str
    fixture: str
    families: tuple = ("llama",)
    parts: tuple = ()

    def build(self, family, backend="eager", budget=None):
        options = {"parts": self.parts} if self.parts else {}
        return old_code(self.fixture).convert(tiny(family, backend), budget, **options)

    @property
    def recording(self):
        return Path(__file__).parent / "recordings" / f"{self.release}.json"


METHODS = {
    "early Cache": Method("4.37.2", "early_cache", _LLAMAS[:3]),
    "square mask": Method("4.38.2", "square_mask"),
    "cache_position": Method("4.47.1", "cache_position", (*_LLAMAS, "gpt_neox", "falcon")),
    "attention interface": Method("4.53.3", "interface", _ALL),
    "past_key_values": Method("4.57.6", "plural", _ALL),
    "tuple layer": Method("4.33.0", "tuple_outer", parts=("layer",)),
    "tuple model": Method("4.33.0", "tuple_outer", parts=("decoder",)),
    "tuple head, model and layer": Method("4.33.0", "tuple_outer", parts=("layer", "decoder", "head")),
    "Cache layer": Method("4.44.2", "cache_outer", parts=("layer",)),
    "Cache model": Method("4.44.2", "cache_outer", parts=("decoder",)),
    "Cache subclasses": Method("4.44.2", "cache_outer", parts=("subclasses",)),
    "Cache layer hooks": Method("4.44.2", "cache_outer", parts=("hooks",)),
}


def _rounded(numbers):
    return [round(number, 5) for number in numbers.flatten().tolist()]


def _generated(model, ids, **options):
    out = generate(model, ids, 4, return_dict_in_generate=True, output_scores=True, **options)
    return {"tokens": out.sequences[:, -4:].tolist(), "numbers": _rounded(torch.stack(out.scores).amax(-1))}


def left_padded(model):
    return _generated(model, padded())


def beams(model):
    return {"tokens": generate(model, padded(), 4, num_beams=2)[:, -4:].tolist()}


def attentions(model):
    return {"numbers": _rounded(model(tokens(4), output_attentions=True).attentions[-1][0, 0])}


def evicting_loop(model):
    """Turns of several tokens, with neither mask nor positions."""
    past, lengths, numbers = None, [], []
    for turn, count in enumerate((9, 1, 3, 1)):
        out = model(tokens(count, turn), past_key_values=past, use_cache=True)
        past = out.past_key_values
        lengths.append(past[0][0].shape[2])
        numbers += _rounded(out.logits[0].amax(-1))
    return {"lengths": lengths, "numbers": numbers}


def evicting_generate(model):
    return _generated(model, tokens(10))


def scenarios(method, family):
    """Before 4.42, and in OPT, `generate` itself lost count once attention had evicted."""
    can_evict = method.release >= "4.42" and family != "opt"
    return left_padded, beams, attentions, evicting_loop, *([evicting_generate] if can_evict else [])


@torch.no_grad()
def observe(model, scenario):
    for module in model.modules():
        if hasattr(module, "budget"):
            module.budget = 7 if scenario.__name__.startswith("evicting") else None
    fed(model).clear()
    return {**scenario(model), "fed": list(fed(model))}


if __name__ == "__main__":
    own = {name: method for name, method in METHODS.items() if method.release == transformers.__version__}
    if not own:
        raise SystemExit(f"No method was written for transformers {transformers.__version__}.")
    lines = [
        f'  "{name}/{family}/{scenario.__name__}": {json.dumps(observe(method.build(family), scenario))}'
        for name, method in own.items()
        for family in method.families
        for scenario in scenarios(method, family)
    ]
    next(iter(own.values())).recording.write_text("{\n" + ",\n".join(lines) + "\n}\n")
