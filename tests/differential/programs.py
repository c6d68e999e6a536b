"""Small programs that use a stock model, drawn by seed. Each returns what it saw, as JSON.

To record them, run this file with an old release and no kvcompat installed: python -m tests.differential.programs
"""

import json
import random
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GenerationConfig

from tests.support.models import RELEASE, VOCABULARY, padded, tiny, tokens
from tests.support.other_models import seeded

RECORDINGS = Path(__file__).with_name("recordings")
#: Each program, and how many seeds it is run with.
PROGRAMS = {}


def drawn(seeds):
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, seeds))[0]


def numbers(tensor):
    return [round(it, 4) for it in tensor.float().flatten().tolist()]


def a_model(draw, **settings):
    return tiny(draw.choice(["llama", "gpt2", "gpt_neox", "opt"]), **settings)


def a_prompt(draw):
    ids = padded(7) if draw.random() < 0.4 else tokens(7, draw.randrange(9))
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def some(draw, **choices):
    return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.5}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    return seeded(transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)))


@drawn(16)
def beams(draw, release):
    model = t5() if draw.random() < 0.2 else a_model(draw)
    kind = draw.choice([{}, {"do_sample": True, "temperature": 1.5}, {"num_beam_groups": 2, "diversity_penalty": 0.7}])
    options = some(draw, length_penalty=[0.5, 2.0], early_stopping=[True, "never"], num_return_sequences=[2])
    prompt = a_prompt(draw)
    eos = model.generate(**prompt, max_new_tokens=3, min_new_tokens=3)[0, -1].item()
    torch.manual_seed(0)
    report = {"return_dict_in_generate": True, "output_scores": True}
    got = model.generate(**prompt, num_beams=4, max_new_tokens=7, eos_token_id=eos, **kind, **options, **report)
    return [got.sequences.tolist(), numbers(got.sequences_scores), got.beam_indices.tolist()]


@drawn(4)
def contrastive(draw, release):
    model, prompt = t5() if draw.random() < 0.3 else a_model(draw), a_prompt(draw)
    if release < (4, 45):  # it compared tokens with padding, which is refused
        prompt = {"input_ids": tokens(7, rows=2)}
    return model.generate(**prompt, top_k=4, penalty_alpha=0.6, max_new_tokens=6, eos_token_id=9).tolist()


@drawn(16)
def settings(draw, release):
    choices = {"repetition_penalty": [3.0], "max_length": [11, 13], "no_repeat_ngram_size": [1], "eos_token_id": [9]}
    model, prompt = a_model(draw, **some(draw, max_length=[12])), a_prompt(draw)
    for owner in (model.config, model.generation_config):
        for name, value in some(draw, **choices).items() if draw.random() < 0.5 else ():
            setattr(owner, name, value)
    options = some(draw, generation_config=[GenerationConfig(bos_token_id=1, **some(draw, **choices))], min_length=[9])
    if draw.random() < 0.3:
        prompt["inputs_embeds"] = model.get_input_embeddings()(prompt.pop("input_ids"))
    return model.generate(**prompt, **options).tolist()


@drawn(2)
def unlimited_sampling(draw, release):
    model, config = a_model(draw), GenerationConfig(do_sample=True, temperature=50.0, top_k=None, max_new_tokens=20)
    torch.manual_seed(0)
    return [model.generate(**a_prompt(draw), generation_config=config).tolist(), config.num_beams]


@drawn(4)
def returned_caches(draw, release):
    model, prompt = a_model(draw), a_prompt(draw)
    past = model(**prompt).past_key_values
    returned = model.generate(**prompt, max_new_tokens=3, return_dict_in_generate=True).get("past_key_values")
    shapes = list(past[0][0].shape), release >= (4, 36) and list(returned[0][0].shape)
    return [isinstance(past, tuple), release < (4, 36) or isinstance(returned, tuple), *shapes]


@drawn(3)
def gaps(draw, release):
    positions = torch.tensor([sorted(draw.sample(range(40), 8))])
    return numbers(
        tiny("gpt2" if release < (4, 38) else "llama")(tokens(8), position_ids=positions, use_cache=False).logits[
            0, -1, :6
        ]
    )


@drawn(2)
def square_masks(draw, release):
    if release < (4, 37):
        return None
    mask = torch.ones(1, 1, 8, 8).tril()
    mask[..., 4:, draw.randrange(4)] = 0
    mask = mask if release < (4, 41) else (1 - mask) * torch.finfo(mask.dtype).min
    return numbers(tiny(backend="eager")(tokens(8), attention_mask=mask).logits[0, -1, :6])


@drawn(4)
def windows(draw, release):
    if release < (4, 37):
        return None
    model = tiny("mistral", draw.choice(["eager", "sdpa"]), sliding_window=4)
    return [numbers(model(tokens(9)).logits[0, -1, :6]), model.generate(tokens(6), max_new_tokens=5).tolist()]


@drawn(2)
def dynamic_rope(draw, release):
    model = tiny(max_position_embeddings=16, rope_scaling={"type": "dynamic", "factor": 4.0})
    return [numbers(model(tokens(count)).logits[0, -1, :4]) for count in (draw.randint(25, 30), 20, 6)]


@drawn(6)
def rounded_rope(draw, release):
    """`half` rounds the frequencies, or only the tables. The keys are scaled down to the tolerance of their dtype."""
    model = tiny(
        draw.choice(["llama", "gpt_neox", "falcon" if release >= (4, 36) else "llama"]), max_position_embeddings=600
    ).half()
    far = model(tokens(500)).past_key_values[0][0].flatten()[-8:]
    return numbers(far / 8)


@drawn(2)
def tied_apart(draw, release):
    model = tiny(tie_word_embeddings=False)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = {"tie_word_embeddings": True, "rope_theta": draw.choice([20.0, 90.0])}
        loaded = type(model).from_pretrained(folder, **options)
    return numbers(loaded(tokens(6)).logits[0, -1, :6])


def save_tokenizer(folder, name):
    """It splits as no stock class does, and its template has no BOS."""
    pieces = ["<unk>", "<s>", "</s>", *"Ġabcdefghijklmnopqrstuvwxyz0123456789.,!?'", "ab", "12", "Ġa"]
    pieces += [f"<{index}>" for index in range(VOCABULARY - len(pieces))]
    merges = [("a", "b"), ("1", "2"), ("Ġ", "a")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    backend.save(f"{folder}/tokenizer.json")
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    config = {"tokenizer_class": name, "chat_template": template, "add_bos_token": "Llama" in name, **special}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


@drawn(4)
def text(draw, release):
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, draw.choice(["LlamaTokenizerFast", "PreTrainedTokenizerFast"]))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("ab 12 , a cab .").input_ids
    chat = release < (4, 34) or tokenizer.apply_chat_template([{"role": "user", "content": "cab"}])
    return [ids, tokenizer.decode(ids), chat]


@drawn(4)
def pipelines(draw, release):
    task = some(draw, task_specific_params=[{"text-generation": {"max_length": 12, "repetition_penalty": 3.0}}])
    with tempfile.TemporaryDirectory() as folder:
        tiny(**task).half().save_pretrained(folder)
        save_tokenizer(folder, "LlamaTokenizerFast")
        pipe = transformers.pipeline("text-generation", model=folder)
    options = {"do_sample": False, "max_new_tokens": 5} if release >= (4, 52) else {}
    return [str(pipe.model.dtype), pipe("a cab", return_tensors=True, **options)[0]["generated_token_ids"]]


def run(name, seed, release):
    with torch.no_grad():
        return PROGRAMS[name][0](random.Random(f"{name} {seed}"), release)


def cases():
    return [(name, seed) for name, (_, seeds) in PROGRAMS.items() for seed in range(seeds)]


if __name__ == "__main__":
    lines = (f'"{name} {seed}": {json.dumps(run(name, seed, RELEASE), separators=",:")}' for name, seed in cases())
    Path(RECORDINGS, f"{transformers.__version__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
