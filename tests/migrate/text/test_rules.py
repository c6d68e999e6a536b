"""Near misses, and what is left to a person. docs/rules.md has the usual case of each rule."""

import pytest

from tests.support.rewriting import assert_left_alone, assert_reported, assert_rewritten, run

T = "import transformers\n"
LLAMA = "from transformers.models.llama.modeling_llama import"


@pytest.mark.parametrize(
    "code",
    [
        T + "out = model(input_ids=x, cache=cache)\nold = getattr(out, 'past_key_values', None)\ncache.crop(n)\n",
        T + "def forward(self, hidden_states, cache=None, **kwargs):\n    return cache.update(k, v, 0)\n",
        T + "def undo(past_key_values, n):\n    past_key_values.crop(-n)\n",
        "from transformers.masking_utils import create_causal_mask\ncreate_causal_mask(**arguments)\n",
        T + "def prepare_inputs_for_generation(self, ids, **kwargs):\n    return base(ids, **kwargs)\n",
        T + "def cut(image, box):\n    return image.crop(box)\n",
        T + "model = transformers.AutoModel.from_pretrained(name)\n",
        T + "model(x, past_key_values=past)  # kvcompat: ignore\n",
        T + "def f(past_key_values):  # kvcompat: ignore\n    return past_key_values[0][0]\n",
        "try:\n    from transformers import AdamW\nexcept ImportError:\n    from torch.optim import AdamW\n",
        "class N(nn.Module):\n  def forward(self, hidden_states, past_key_value):\n    return past_key_value[0]\n",
    ],
)
def test_left_alone(code):
    assert_left_alone(code)


def test_the_keyword_stays_for_an_earlier_target():
    assert_left_alone(T + "past = model(x, past_key_values=past).past_key_values\n", target=(5, 23))


@pytest.mark.parametrize(
    "loop",
    [
        "for chunk in ids.split(3, 1):\n    model(chunk, past_key_values=past)",
        "for _ in range(9):\n    out = model(x, past_key_values=past)\n    x = out.logits.argmax(-1)",
        "for _ in range(9):\n    x = out.logits.argmax(-1)\n    out = model(x, past_key_values=past)",
    ],
)
def test_a_loop_that_feeds_one_sequence_needs_no_date(loop):
    assert_rewritten(f"{T}past = model(ids).past_key_values\n{loop}\n", "cache=past")


def test_remote_code_may_not_know_the_new_keyword():
    assert_rewritten(T + "m = load(trust_remote_code=True)\nm(x, past_key_values=past)\n", 'old_call(m, "5.23")')


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (T + "def f(past_key_values):\n    return [m(x, past_key_values=past_key_values) for x in xs]\n", "used again"),
        (T + "_, past = m(x, return_dict=False)\nm(y, past)\nm(z, past)\n", "used again"),
        ("from transformers import top_k_top_p_filtering\ntop_k_top_p_filtering(x)\n", "is gone"),
        (f"{LLAMA} LlamaModel\nLlamaModel._prepare_decoder_attention_mask = mine\n", "no longer calls"),
        (
            f"{LLAMA} LlamaRotaryEmbedding\nclass Mine(LlamaRotaryEmbedding):\n    pass\nLlamaRotaryEmbedding(8)\n",
            "rotary",
        ),
        (T + "model.greedy_search(ids)\nmodel._get_logits_warper\n", "greedy_search"),
    ],
)
def test_reported(code, reason):
    assert_reported(code, reason)


def test_a_leftover_raises_only_when_it_is_reached():
    code = run(f"def f(model):\n    {T}    model.greedy_search(model._get_logits_warper)\n").code
    scope = {}
    exec(code.replace(T, "pass\n"), scope)
    with pytest.raises(NotImplementedError, match=r"TODO\(kvcompat\): `generate` no longer has `greedy_search`"):
        scope["f"](None)


@pytest.mark.parametrize(
    "code",
    [
        "import os\nos.environ['HF_HOME'] = home\nimport transformers\nprint(cache.seen_tokens)\n",
        "import os\ndef main():\n    os.environ['HF_HOME'] = home\n    import transformers\n    cache.seen_tokens\n",
    ],
)
def test_a_new_import_stays_below_the_environment(code):
    new = run(code).code
    assert new.index("import transformers") < new.index("from kvcompat.helpers import old_cache")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from transformers.modeling_utils import Conv1D\nConv1D(1, 2)\n", "transformers.pytorch_utils import Conv1D"),
        (f"{LLAMA} *\nclass Mine(LlamaAttention):\n    pass\n", f"{LLAMA} LlamaAttention"),
        (T + "transformers.models.llama.modeling_llama.LlamaFlashAttention2.forward = f\n", "backend_class("),
    ],
)
def test_removed_names(code, expected):
    assert_rewritten(code, expected)


def test_a_rewrite_inside_an_f_string_uses_the_other_quotes():
    assert_rewritten(T + 'print(f"{cache.seen_tokens}")\n', "f\"{old_cache(cache, '4.53').seen_tokens}\"")


def test_a_cache_may_reach_generate_through_keywords():
    code = T + "def ask(**options):\n    return model.generate(ids, **options)\nask(past_key_values=pairs)\n"
    assert_rewritten(code, 'old_call(model.generate, "4.40")', written_for=(4, 40))


def test_edits_inside_edits_are_all_made():
    code = T + "model(x, past_key_values=model(y).past_key_values).past_key_values.key_cache[0]\n"
    inner = 'past_of(old_call(model, "4.55")(y), "4.55")'
    assert_rewritten(code, f'old_cache(past_of(old_call(model, "4.55")(x, past_key_values={inner}), "4.55"), "4.55")')


def test_no_forward_is_decorated_without_its_mask():
    code = T + "def forward(self, hidden_states, past_key_value=None):\n    return 1, None, past_key_value\n"
    assert_left_alone(code, skip=["attention-mask"])
