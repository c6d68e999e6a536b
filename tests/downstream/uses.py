"""Each package, used as its README says. `python -m tests.downstream.uses NAME...` prints what they give, as JSON."""

import json
import string
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers

from tests.support.models import generate, padded, tiny, tokens
from tests.support.other_models import other, seeded, watched

LETTERS = ["<pad>", "<s>", "<unk>", *string.printable]
UNGROUPED = {"num_key_value_heads": 4, "rope_theta": 10000.0}


def characters(folder):
    """A saved tokenizer with one token for each character."""
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<s>", "unk_token": "<unk>", "clean_up_tokenization_spaces": False}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "tokenizer")
    return str(folder / "tokenizer")


def attention_sinks(folder):
    import attention_sinks

    results = {}
    for family in ("llama", "mistral", "gpt_neox"):
        tiny(family).save_pretrained(folder / family)
        sizes = {"attention_sink_size": 2, "attention_sink_window_size": 8}
        model = attention_sinks.AutoModelForCausalLM.from_pretrained(folder / family, **sizes)
        fed = watched(model)
        stored = model(tokens(14)).past_key_values[0][0].shape[2]
        results[family] = {"stored": stored, "tokens": generate(model, tokens(6), 16).tolist(), "fed": fed}
    return results


def fschat(folder):
    from fastchat.model import monkey_patch_non_inplace as patch

    attention = transformers.models.llama.modeling_llama.LlamaAttention
    with (
        mock.patch.object(attention, "forward", attention.forward),  # puts the stock one back
        mock.patch.object(patch, "apply_rotary_pos_emb", wraps=patch.apply_rotary_pos_emb) as rotate,
    ):
        patch.replace_llama_attn_with_non_inplace_operations()
        model = tiny(**UNGROUPED)
        fed = watched(model)
        return {"tokens": generate(model, padded()).tolist(), "fed": fed, "patched calls": rotate.call_count}


def peft(folder):
    import peft

    results = {}
    for name, base in {
        "gpt2": tiny("gpt2"),
        "llama": tiny(**UNGROUPED),
        "bloom": other("bloom"),
        "t5": other("t5"),
    }.items():
        task = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
        model = peft.get_peft_model(base, peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=3))
        (prefix,) = seeded(model.prompt_encoder).parameters()
        ids = tokens(7, rows=2)
        with torch.enable_grad():
            loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
            loss.backward()
        fed = watched(base)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "pad_token_id": 0}
        generated = model.eval().generate(input_ids=ids, **options).tolist()
        results[name] = {
            "loss": loss.item(),
            "gradient": prefix.grad.norm().item(),
            "tokens": generated,
            "fed": fed[-6:],
        }
    return results


def medusa(folder):
    from medusa.model.medusa_model import KVLlamaForCausalLM, MedusaModel

    tiny(**UNGROUPED, max_position_embeddings=256).save_pretrained(folder / "llama")
    model = MedusaModel(KVLlamaForCausalLM.from_pretrained(folder / "llama"), 2, 1, characters(folder))
    seeded(model.medusa_head)
    fed = watched(model.base_model)
    return {"texts": [step["text"] for step in model.medusa_generate(tokens(6), max_steps=8)], "fed": fed}


def jsonformer(folder):
    from jsonformer import Jsonformer

    kinds = {"name": {"type": "string"}, "age": {"type": "number"}, "tall": {"type": "boolean"}}
    model = tiny(max_position_embeddings=512, vocab_size=len(LETTERS))
    model.lm_head.weight[[LETTERS.index(blank) for blank in string.whitespace + "."]] = 0  # it retries these for ever
    tokenizer = transformers.AutoTokenizer.from_pretrained(characters(folder))
    return Jsonformer(model, tokenizer, {"type": "object", "properties": kinds}, "a person")()


def use(name):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        return globals()[name](Path(folder))


if __name__ == "__main__":
    print(json.dumps({"release": transformers.__version__} | {name: use(name) for name in sys.argv[1:]}))
