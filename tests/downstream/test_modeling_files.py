"""Old releases' modeling files, published as hub authors publish their copies, against the stock model."""

import json
import re

import pytest
import torch
import transformers

from tests.support.models import SETTINGS, close, generate, padded, tiny
from tests.support.other_models import OTHERS, TOKENS, other, watched

CASES = [
    (release, family)
    for release, families in {
        "4.34.0": "llama mistral gpt_neox opt gpt2 falcon bloom gptj mpt t5 bart",
        "4.41.2": "llama mistral qwen2 phi3 gpt_neox opt gpt2 falcon bloom gptj gemma t5 bart",
        "4.47.1": "llama mistral qwen2 phi3 gpt_neox opt gpt2 falcon bloom gptj gemma t5 bart",
        "4.57.6": "llama mistral qwen2 phi3 gpt_neox opt gpt2 falcon bloom gptj gemma t5 bart mixtral",
        "5.8.0": "llama cohere mixtral",
    }.items()
    for family in families.split()
]


def absolute(source):
    """The loader takes only relative imports of siblings, and insists on every package outside a `try`."""
    source = re.sub(r"from \.\.\.(\w)", r"from transformers.\1", source).replace(
        "from ... import", "from transformers import"
    )
    source = re.sub(r"from \.\.(\w)", r"from transformers.models.\1", source)
    return re.sub(r"from flash_attn\b.*", "pass", source)


def publish(stock, family, package, folder):
    stock.save_pretrained(folder)
    for kind in ("configuration", "modeling"):
        name = f"{kind}_{family}.py"
        (folder / name).write_text(absolute((package / "models" / family / name).read_text("utf-8")), "utf-8")
    auto = "AutoModelForSeq2SeqLM" if stock.config.is_encoder_decoder else "AutoModelForCausalLM"
    classes = {
        "AutoConfig": f"configuration_{family}.{type(stock.config).__name__}",
        auto: f"modeling_{family}.{type(stock).__name__}",
    }
    settings = {"model_type": family, "auto_map": classes, **TOKENS, **(SETTINGS | OTHERS).get(family, OTHERS["gemma"])}
    (folder / "config.json").write_text(json.dumps(settings))
    return getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize(("release", "family"), CASES)
def test_old_file_generates_as_the_stock_model_does(release, family, old_releases, tmp_path):
    stock = tiny(family) if family in SETTINGS else other(family)
    model = publish(stock, family, old_releases / release / "transformers", tmp_path)
    assert type(model).__module__.startswith("transformers_modules")

    fed = watched(model)
    for options in ({}, {"num_beams": 2}):
        options |= {"return_dict_in_generate": True, "output_scores": True}
        got, wanted = generate(model, padded(), **options), generate(stock, padded(), use_cache=False, **options)
        assert torch.equal(got.sequences, wanted.sequences)
        close(got.scores, wanted.scores)
        assert fed[-5:] == [1] * 5
