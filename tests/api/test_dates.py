"""Modules of different dates share a process, and each gets its own meanings."""

import importlib
import subprocess
import sys

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError
from tests.support.conversations import joined, last, turn, watched
from tests.support.models import RELEASE, close, generate, recompute, tiny, tokens
from tests.support.other_models import other

needs_relative_crop = pytest.mark.skipif(RELEASE < (5, 14), reason="crop(0) has its old meaning for everyone")
CROP = "def left_after_zero(cache):\n    cache.crop(0)\n    return cache.get_seq_length()\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    def make(name, code, pin=None):
        project = tmp_path / name
        (project / ".git").mkdir(parents=True)
        (project / f"{name}.py").write_text(code)
        if pin:
            (project / "requirements.txt").write_text(f"transformers{pin}")
        monkeypatch.syspath_prepend(project)
        monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module(name)

    return make


def filled():
    return tiny()(tokens(5), past_key_values=transformers.DynamicCache()).past_key_values


@needs_relative_crop
def test_three_packages_in_one_process(package):
    kvcompat.install(written_for={"named": "4.44"})
    modules = package("named", CROP), package("pinned", CROP, "==4.47.1"), package("fresh", CROP)
    assert [module.left_after_zero(filled()) for module in modules] == [0, 0, 5]


@pytest.mark.skipif(RELEASE < (5, 16), reason="the range includes the host")
def test_a_range_across_the_change_is_refused_and_changes_nothing(package, installed):
    cache = filled()
    with pytest.raises(CompatError, match=r'written_for=\{"ranged": "5\.13"\}'):
        package("ranged", CROP, ">=5.10,<5.16").left_after_zero(cache)
    assert cache.get_seq_length() == 5


@needs_relative_crop
def test_a_script_given_as_a_string_is_dated_by_what_it_uses(tmp_path):
    script = (
        "import kvcompat; kvcompat.install()\n"
        "import torch, transformers\n"
        "cache = transformers.DynamicCache()\n"
        "cache.update(torch.ones(1, 1, 3, 1), torch.ones(1, 1, 3, 1), 0)\n"
        "cache.crop(cache.key_cache[0].shape[2] - 3)\n"
        "print(cache.get_seq_length())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).split() == ["0"]


def test_explain_gives_each_date_and_its_source(package):
    kvcompat.install(written_for={"absent": "4.37"})
    model = tiny()
    model.register_forward_hook(package("watcher", "def hook(*arguments): pass", "==4.33.0").hook)
    report = kvcompat.explain(model)
    assert "date of watcher: 4.33 (transformers==4.33.0 in" in report
    assert "date of absent: 4.37 (written_for['absent']); nothing of that name has been imported" in report


@pytest.mark.parametrize("image", [-1, -2, -200])
def test_no_token_id_is_taken_for_padding(image):
    def with_images(model):
        """An image is given as a negative id, and embedded as token 7 is."""
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].where(args[0] >= 0, 7))
        return model

    kvcompat.install(written_for={__name__: "4.33"})
    model, ids = watched(with_images(tiny())), joined(tokens(3), torch.full((1, 2), image), tokens(2, 1))
    first = turn(model, ids)
    second = turn(model, tokens(3, 2), cache=first.past_key_values)
    assert last(first) == last(recompute(with_images(tiny()), ids, 4))
    assert last(second) == last(recompute(with_images(tiny()), joined(first.sequences, tokens(3, 2)), 4))
    assert model.lengths == [4, 1, 1, 1]


def test_a_preparation_that_discards_the_cache_gets_the_whole_text_each_step():
    def prepare_inputs_for_generation(input_ids, past_key_values=None, **kwargs):
        return {"input_ids": input_ids, "past_key_values": None}

    kvcompat.install(written_for={__name__: "4.33"})
    model = watched(tiny())
    model.prepare_inputs_for_generation = prepare_inputs_for_generation
    assert generate(model, tokens(5), 3).equal(recompute(tiny(), tokens(5), 3))
    assert model.lengths == [5, 6, 7]


def test_every_name_that_a_model_class_lists_can_be_read(installed):
    members = {name: getattr(transformers.LlamaForCausalLM, name) for name in dir(transformers.LlamaForCausalLM)}
    assert callable(members["forward"])


@pytest.mark.skipif(RELEASE < (4, 44), reason="no crop")
def test_from_legacy_cache_copies(installed):
    cache = filled()
    transformers.DynamicCache.from_legacy_cache(cache).crop(2)
    ids = joined(tokens(5), tokens(1, 1))
    close(tiny()(ids[:, 5:], past_key_values=cache).logits, tiny()(ids).logits[:, 5:])


@pytest.mark.skipif(RELEASE < (5, 0), reason="the range includes the host")
def test_a_hook_that_may_be_from_either_side_of_a_change_gets_a_cache_that_suits_both(package, installed):
    code = """
import transformers

class Asking(transformers.GemmaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, cache_position=None, **kwargs):
        self.was_filled.append(bool(past_key_values) and past_key_values.get_seq_length() > 0)
        return {"input_ids": input_ids[:, cache_position], "past_key_values": past_key_values}

    def forward(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        return super().forward(input_ids, past_key_values=past_key_values)
"""
    stock = other("gemma")
    model = package("asking", code, ">=4.44,<5").Asking(stock.config).eval()
    model.load_state_dict(stock.state_dict())
    model.was_filled = []
    assert generate(model, tokens(5), 3).equal(recompute(stock, tokens(5), 3))
    assert model.was_filled == [False, True, True]
