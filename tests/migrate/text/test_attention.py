import pytest

from tests.support.rewriting import APPEND, assert_left_alone, assert_reported, assert_rewritten, attention, run

MODERN = """
k, v = cache.update(self.k_proj(hidden_states), self.v_proj(hidden_states), self.layer_idx)
return attend(k, v, attention_mask), None
"""
LLAMA = "from transformers.models.llama.modeling_llama import "


def test_modern_attention_is_left_alone():
    assert_left_alone(attention(MODERN, "position_embeddings, attention_mask, cache=None, **kwargs"))


def test_the_target_picks_the_keyword():
    code = attention(MODERN.replace("cache", "past_key_values"), "attention_mask, past_key_values=None, **kwargs")
    assert_left_alone(code, target=(4, 57))
    assert_rewritten(code, "cache=None", 'cache = kwargs.pop("past_key_values", cache)')
    assert_rewritten(attention(APPEND), 'past_key_values = kwargs.pop("cache", past_key_values)', target=(4, 57))


def test_code_migrated_for_one_target_needs_nothing_for_the_other():
    assert_left_alone(run(attention(APPEND), target=(4, 57)).code)


@pytest.mark.parametrize("header", ["import torch", "import paddle\nfrom paddlenlp.transformers import LlamaModel"])
def test_another_librarys_attention_is_left_alone(header):
    assert_left_alone(attention(APPEND, header=header))


def test_a_model_that_only_borrows_a_tokenizer_is_left_alone():
    assert_left_alone("""
        from transformers import AutoTokenizer
        class Attention(nn.Module):
            def forward(self, hidden_states, past_key_value=None):
                return hidden_states, None, (torch.cat([past_key_value[0], k], 2), v)
        class Block(nn.Module):
            def __init__(self):
                self.attn = Attention()
            def forward(self, x, past_key_values):
                return self.attn(x, past_key_value=past_key_values[0])
    """)


def test_dead_plumbing_goes_and_comments_stay():
    body = APPEND.replace(
        "if past_key_value is not None:", "resumed = past_key_value is not None\nif resumed:\n    # grow"
    )
    code = assert_rewritten(attention(body.replace("else None", "else None  # remember")), "cache.update(k, v")
    assert "resumed" not in code
    assert "use_cache" not in code
    assert "# grow" in code
    assert "# remember" in code


def test_variables_that_were_dead_before_stay():
    assert "unused = 1" in run(attention("unused = 1" + APPEND)).code


def test_a_test_for_history_does_not_become_a_test_for_a_cache():
    body = APPEND.replace("k, v = self", "if past_key_value is None:\n    self.reset()\nk, v = self")
    code = assert_rewritten(attention(body), "past_key_value = read_layer(cache, self.layer_idx)", "cache.update(")
    assert "if past_key_value is None:" in code


def test_keys_that_change_before_they_are_kept_are_not_updated_early():
    code = assert_rewritten(
        attention(APPEND.replace("past_key_value = (", "k = k / 2\npast_key_value = (")), "write_layer("
    )
    assert ".update(" not in code


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("dim=2", "dim=1", "tokens on axis 2"),
        ("(k, v) if", "(k, v, scale) if", "more than a key and a value"),
        ("past_key_value[1]", "past_key_value[2]", "more than a key and a value"),
        ("torch.cat([past_key_value[0], k], dim=2)", "past_key_value[0].cat(k)", "objects of this project"),
        ("None, past_key_value", "None, None", "never fills the cache"),
        ("return attend(k, v), None, past_key_value", "return finish(k, v, past_key_value)", "not spelled out"),
        ("attend(k, v)", "original(self, hidden_states, past_key_value)", "hands the cache on to `original`"),
        ("k, v = self", "cache = {}\nk, v = self", "needs the name `cache`"),
        ("attend(k, v)", "self._flash_attention_forward(k, v)", "no longer has `_flash_attention_forward`"),
        ("attend(k, v)", "attend(k, v, self.rotary_emb.inv_freq)", "no longer has `rotary_emb`"),
        ("attend(k, v)", "attend(k, v, self.rotary_emb(v, seq_len=9))", "2 or 4 dimensions"),
    ],
)
def test_a_doubt_leaves_the_whole_function(old, new, reason):
    assert_reported(attention(APPEND.replace(old, new)), reason)


def test_flash_attention_is_reported():
    body = APPEND.replace("attend(k, v)", "flash_attn_func(k, v, attention_mask)")
    assert_reported(attention(body, "attention_mask=None, past_key_value=None, use_cache=False"), "flash attention")


def test_other_families_are_reported():
    assert_reported(attention(APPEND, header="from transformers import BartModel"), "bart is not rewritten")
    assert_reported(attention(APPEND, header="import transformers"), "cannot tell which model")


def test_a_forward_that_is_also_called_directly_is_reported():
    assert_reported(attention(APPEND) + "\nresult = forward(module, x)\n", "also called directly")


def test_a_class_changes_as_a_whole_or_not_at_all():
    forward = "\n".join(
        f"    {line}" for line in attention(APPEND.replace("dim=2", "dim=1"), header="").splitlines()[2:]
    )
    code = f"""{LLAMA}LlamaRotaryEmbedding
class Mine(nn.Module):
    def __init__(self, config):
        self.theta = config.rope_theta
{forward}
layer.self_attn = Mine(config)
"""
    assert_reported(code, "axis 2")


def test_skipping_one_joint_rule_withholds_the_others_and_says_so():
    outcome = run(attention(APPEND), skip=["tuple-cache"])
    assert outcome.code == attention(APPEND)
    assert "only works together with tuple-cache" in outcome.findings[0].reason


@pytest.mark.parametrize("line", ["use_cache=False):", "dim=2)"])
def test_an_opt_out_in_attention_covers_the_function(line):
    assert_left_alone(attention(APPEND).replace(line, f"{line}  # kvcompat: ignore", 1))


@pytest.mark.parametrize(
    ("use", "call"),
    [
        ("cos[position_ids]", "rotary_table(self, v, n)"),
        ("cos.squeeze(1).squeeze(0)", "rotary_table(self, v, n, ndim=4)"),
        ("cos[:, :, -1:]", "rotary_table(self, v, n, ndim=4)"),
    ],
)
def test_the_table_has_the_shape_that_the_code_expects(use, call):
    body = APPEND.replace("return attend(k, v)", f"cos, sin = self.rotary_emb(v, seq_len=n)\nreturn attend({use})")
    assert_rewritten(attention(body), call)


@pytest.mark.parametrize(
    "change", ["position_ids[0][0] = 3", "position_ids = position_ids // 2", "position_ids.clamp_(0, 9)"]
)
def test_changed_positions_do_not_get_the_models_embeddings(change):
    rotate = f"{change}\ncos, sin = self.rotary_emb(v, seq_len=n)\nq, k = rope(q, k, cos, sin, position_ids)\nreturn"
    parameters = "position_ids=None, past_key_value=None, use_cache=False"
    code = attention(APPEND.replace("return", rotate), parameters, f"{LLAMA}apply_rotary_pos_emb as rope")
    assert "position_embeddings" not in assert_rewritten(code, "rope(q, k, cos[position_ids], sin[position_ids])")


def test_opt_loses_the_branches_for_an_encoder():
    body = """
        crossing = key_value_states is not None
        if crossing and past_key_value is not None:
            k, v = past_key_value
        elif past_key_value is not None:
            k, v = project(hidden_states)
            k = torch.cat([past_key_value[0], k], dim=2)
            v = torch.cat([past_key_value[1], v], dim=2)
        else:
            k, v = project(hidden_states)
        if self.is_decoder:
            past_key_value = (k, v)
        return attend(k, v), None, past_key_value
    """
    code = attention(body, "key_value_states=None, past_key_value=None", "from transformers import OPTModel")
    assert "crossing" not in assert_rewritten(
        code, "    if cache is not None:\n        k, v = project", "cache.update("
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (
            f"{LLAMA}LlamaAttention\nclass A(LlamaAttention):\n    def _init_rope(self): ...",
            "no longer calls `_init_rope`",
        ),
        (f"{LLAMA}LlamaModel\nLlamaModel._update_causal_mask = mine", "no longer call `_update_causal_mask`"),
        (f"{LLAMA}LlamaSdpaAttention\nLlamaSdpaAttention.forward = mine", "`LlamaSdpaAttention` is gone"),
        (
            f"{LLAMA}LlamaRotaryEmbedding\nclass R(LlamaRotaryEmbedding):\n    def __init__(self, dim): ...",
            "constructor",
        ),
        (f"{LLAMA}apply_rotary_pos_emb\nq, k = apply_rotary_pos_emb(q, k, cos, sin, ids)", "no longer takes"),
        (
            f"{LLAMA}LlamaAttention\nclass A(LlamaAttention):\n    def forward(self, **kw): return x, w, p",
            "looks like old",
        ),
        (f"{LLAMA}*", "`import *`"),
        ("import transformers\ndef hook(module, args, kwargs):\n    return kwargs['past_key_value']", "its keywords"),
        ("import transformers\nout, weights, present = layer.self_attn(x)", "in the old way"),
    ],
)
def test_what_would_be_bypassed_or_break_is_reported(code, reason):
    assert_reported(code + "\n", reason)


def test_a_result_that_is_named_first():
    body = APPEND.replace(
        "return attend(k, v), None, past_key_value", "result = (k, None, past_key_value)\nreturn result"
    )
    assert_rewritten(attention(body), "result = (k, None)", "cache.update(")


def test_gpt_neox_with_a_cache_of_its_own_making_settles_after_one_run():
    body = """
        k, v = grow(layer_past, *project(hidden_states))
        return attend(k, v), (k, v)
    """
    code = attention(body, "attention_mask, position_ids, layer_past=None", "from transformers import GPTNeoXModel")
    assert_rewritten(code, "grow(past_pair,", "write_layer(layer_past, self.layer_idx, (k, v))", "attend(k, v), None")


def test_a_wrapper_cannot_borrow_what_the_stock_module_has_lost():
    forward = "\n".join(f"    {line}" for line in attention(APPEND, header="").splitlines()[2:])
    code = f"""from transformers import LlamaModel
class Wrapper(nn.Module):
    def __init__(self, old):
        self.k_proj, self.num_heads = old.k_proj, old.num_heads
{forward}
"""
    assert_rewritten(code, "old.config.num_attention_heads")
    assert_reported(code.replace("old.num_heads", "old.rotary_emb"), "no longer has `rotary_emb`")


def test_cache_position_is_supplied_once():
    body = (
        "k, v = layer_past.update(*project(hidden_states, cache_position), self.layer_idx)\nreturn attend(k, v), None"
    )
    parameters = "attention_mask, position_ids, layer_past=None, cache_position=None"
    assert_rewritten(attention(body, parameters, "from transformers import GPTNeoXModel"), "= new_positions(")


def test_a_subclass_that_takes_its_bases_name():
    code = f"""{LLAMA}LlamaAttention
class LlamaAttention(LlamaAttention):
    def __init__(self, config):
        super().__init__(config)
        self.scores = [0] * self.num_heads
"""
    assert_rewritten(code, "super().__init__(config, layer_idx=layer_idx)", "[0] * self.config.num_attention_heads")
