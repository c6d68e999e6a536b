"""What people do with any model keeps working on a bridged one."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import kvcompat
from tests.bridge.models import (
    FAMILIES,
    LAYERS,
    RELEASE,
    VOCABULARY,
    close,
    config_for,
    fed,
    generate,
    old_code,
    padded,
    recompute,
    tiny,
    tokens,
)
from tests.bridge.test_recorded import EXPECTED, check


def test_bfloat16_matches_eager_attention(installed):
    wanted = tiny(backend="eager", rope_theta=1.0).bfloat16()  # a base whose frequencies survive the cast
    model = old_code("position_shift").convert(tiny(rope_theta=1.0)).bfloat16()
    out = model(tokens(8))
    assert (out.logits.dtype, out.past_key_values[0][0].dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(model(tokens(1)).logits, wanted(tokens(1)).logits.float())
    torch.testing.assert_close(out.logits, wanted(tokens(8)).logits.float(), atol=0.1, rtol=0)
    assert generate(model, padded()).shape == (2, 16)
    assert fed(model) == [8, 1, 10, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_model_gives_attention_weights_on_any_backend(family):
    wanted = tiny(family, backend="eager")(tokens(5), output_attentions=True)
    got = kvcompat.patch(tiny(family))(tokens(5), output_attentions=True)
    close((got.attentions, got.logits), (wanted.attentions, wanted.logits))


def test_tuple_results_keep_their_old_order(shifted):
    ids = tokens(5)
    options = {"output_attentions": True, "output_hidden_states": True, "return_dict": False}
    loss, logits, past, hidden, weights = shifted(ids, labels=ids, **options)
    assert (loss.dim(), logits.shape[-1], past[0][0].shape) == (0, VOCABULARY, (1, 2, 5, 8))
    assert (len(hidden), weights[0].shape) == (LAYERS + 1, (1, 4, 5, 5))


def test_positions_that_old_code_overwrites_are_private(shifted):
    positions = torch.tensor([[40]])
    shifted(tokens(1), position_ids=positions, past_key_values=shifted(tokens(4)).past_key_values)
    assert positions.item() == 40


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


def test_a_copy_runs_its_own_weights(heavy):
    generate(heavy, tokens(4), 1)
    fed(heavy).clear()
    clone = copy.deepcopy(heavy)
    for weight in heavy.parameters():
        weight.zero_()
    check(clone, "heavy_hitter-left_padded")
    assert fed(heavy) == []


def test_a_pickled_model_brings_the_bridge_with_it(heavy):
    generate(heavy, tokens(4), 1)
    fed(heavy).clear()
    stored = pickle.dumps(heavy)
    kvcompat.uninstall()
    check(pickle.loads(stored), "heavy_hitter-left_padded")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_model_can_be_unpickled(family):
    wanted, stored = tiny(family)(tokens(4)).logits, pickle.dumps(tiny(family))
    kvcompat.install()
    assert torch.equal(pickle.loads(stored)(tokens(4)).logits, wanted)
    assert torch.equal(pickle.loads(pickle.dumps(kvcompat.patch(tiny(family))))(tokens(4)).logits, wanted)


def test_the_classes_that_a_pickled_model_names_stay_where_they_are():
    """Models that were saved whole hold these paths."""
    for module, names in {
        "bridge.attention": "AttentionLink",
        "bridge.families.falcon": "FalconRotaryEmbedding",
        "bridge.families.gpt_neox": "GPTNeoXRotaryEmbedding",
        "bridge.layer": "LayerLink",
        "bridge.links": "CheckpointLink",
        "bridge.state": "Bridged",
        "generation.links": (
            "DefaultCacheLink PreparationLink ProcessorsLink ReorderDispatchLink ReorderLink UpdateLink"
        ),
        "helpers.rotary": "RotaryTable",
        "legacy.rope": "Rope",
        "legacy.rotary": "RotaryEmbedding",
    }.items():
        for name in names.split():
            assert pickle.loads(f"ckvcompat.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "falcon"])
def test_save_pretrained_writes_the_stock_files(family, tmp_path):
    tiny(family).save_pretrained(tmp_path / "stock")
    model = kvcompat.patch(old_code("position_shift").convert(tiny(family)))
    generate(model, tokens(4))
    model.save_pretrained(tmp_path / "bridged")
    assert list(model.state_dict()) == list(tiny(family).state_dict())
    assert (tmp_path / "bridged/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    kvcompat.uninstall()
    ours, stock = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("bridged", "stock"))
    assert torch.equal(ours(tokens(4)).logits, stock(tokens(4)).logits)


def test_pipeline(heavy):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    pipeline = transformers.pipeline("text-generation", model=heavy, tokenizer=tokenizer)
    (result,) = pipeline(tokenizer.decode(tokens(10)[0]), max_new_tokens=6, do_sample=False, return_tensors=True)
    assert [result["generated_token_ids"]] == EXPECTED["heavy_hitter-greedy"]["tokens"]


def test_two_threads_interleaved_layer_by_layer(shifted):
    prompts, meeting = [padded(), tokens(5, 1)], threading.Barrier(2, timeout=60)
    wanted = [generate(tiny(), ids).tolist() for ids in prompts]

    def wait_for_the_other(*_):
        meeting.wait()

    for layer in shifted.model.layers:
        layer.self_attn.register_forward_pre_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda ids: generate(shifted, ids).tolist(), prompts)) == wanted


@pytest.mark.parametrize("interruption", [ZeroDivisionError, KeyboardInterrupt])
def test_a_call_after_an_exception(interruption, shifted):
    def fail(*_):
        raise interruption

    ids = tokens(9)
    cache = transformers.DynamicCache() if RELEASE >= (4, 36) else None
    cache = shifted(ids[:, :5], past_key_values=cache).past_key_values
    with shifted.model.layers[1].self_attn.register_forward_hook(fail):
        with pytest.raises(interruption):
            shifted(ids[:, 5:], past_key_values=cache)
        with pytest.raises(interruption):
            generate(shifted, ids, past_key_values=cache)
    assert torch.equal(generate(shifted, ids, past_key_values=cache), recompute(tiny(), ids))


def dispatch(model, folder):
    torch.save(tiny().state_dict(), folder / "weights.bin")
    places = {name: "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {"layers.0": "cpu", "layers.1": "disk", "layers.2": "disk"}
    places = {"lm_head": "cpu", **{f"model.{name}": place for name, place in places.items()}}
    model = accelerate.load_checkpoint_and_dispatch(model, str(folder / "weights.bin"), places, offload_folder=folder)
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    return model.eval()


def test_empty_weights_then_convert_then_disk_offload(installed, tmp_path):
    with accelerate.init_empty_weights():
        model = old_code("heavy_hitter").convert(transformers.AutoModelForCausalLM.from_config(config_for()))
    check(kvcompat.patch(dispatch(model, tmp_path)), "heavy_hitter-left_padded")


@pytest.mark.parametrize("fixture", ["position_shift", "after_stock"])
def test_disk_offload_before_install(fixture, tmp_path):
    model = old_code(fixture).convert(dispatch(tiny(), tmp_path))
    check(kvcompat.patch(model), f"{fixture.removeprefix('position_')}-left_padded")


def test_drafting_with_old_attention(shifted):
    ids = tokens(5).repeat(1, 3)
    wanted = recompute(tiny(), ids, 8)
    assert torch.equal(generate(shifted, ids, 8, assistant_model=tiny(rope_theta=50.0), eos_token_id=2), wanted)
    assert 1 < max(fed(shifted)[1:]) < 15 == fed(shifted)[0]


@pytest.mark.skipif(RELEASE < (4, 57), reason="earlier releases do not compile whole")
def test_stock_model_still_compiles_whole(installed):
    model = tiny()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(tokens(5), use_cache=False).logits, model(tokens(5), use_cache=False).logits)


def test_compiled_old_attention_runs(heavy):
    wanted = heavy(tokens(10))
    got = torch.compile(heavy, backend="eager")(tokens(10))
    close((got.logits, got.past_key_values[2]), (wanted.logits, wanted.past_key_values[2]))
    assert fed(heavy) == [10, 10]
