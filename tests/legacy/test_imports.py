"""Removed names import again, for code that needs them and for no other."""

import importlib
import math
import typing

import pytest
import torch
import transformers

import kvcompat
from kvcompat.history.names import removed_from
from tests.support.models import FAMILIES, RELEASE

since_five = pytest.mark.skipif(RELEASE < (5, 0), reason="these names went with 5.0")
LLAMA = "transformers.models.llama.modeling_llama"


def run(code, **names):
    exec(code, names)
    return names


def test_every_removed_name_of_the_main_modules_imports(installed):
    modules = ["cache_utils", "generation", "generation.utils", "modeling_utils", "pytorch_utils", "utils"]
    modules += [f"models.{family}.modeling_{family}" for family in FAMILIES]
    paths = ["transformers", *(f"transformers.{module}" for module in modules)]
    wanted = [(path, name) for path in paths for name in removed_from(path, RELEASE)]
    assert len(wanted) > 10 or RELEASE < (4, 37)
    for path, name in wanted:
        assert name in run(f"from {path} import {name}")


@pytest.mark.parametrize(
    "name", ["_make_causal_mask", "math", "LlamaLinearScalingRotaryEmbedding", "LLAMA_START_DOCSTRING"]
)
def test_table_agrees_with_this_release(name):
    assert (name in removed_from(LLAMA, RELEASE)) != hasattr(importlib.import_module(LLAMA), name)


def test_moved_names_and_reexports_are_forwarded(installed):
    names = run(f"from {LLAMA} import math, F, List, CrossEntropyLoss\nfrom transformers.modeling_utils import Conv1D")
    assert (names["math"], names["F"], names["List"]) == (math, torch.nn.functional, typing.List)  # noqa: UP006
    assert names["CrossEntropyLoss"] is torch.nn.CrossEntropyLoss
    assert names["Conv1D"] is transformers.pytorch_utils.Conv1D
    assert transformers.models.llama.modeling_llama._CONFIG_FOR_DOC == "LlamaConfig"


def test_rebuilt_names_work(installed):
    from transformers.models.bart.modeling_bart import _expand_mask
    from transformers.models.gptj.modeling_gptj import get_embed_positions
    from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING
    from transformers.utils import TRANSFORMERS_CACHE, is_tf_available, is_torch_fx_available

    assert (_expand_mask(torch.tensor([[0, 1]]), torch.float32, 1) < 0).tolist() == [[[[True, False]]]]
    assert get_embed_positions(torch.ones(5, 4), torch.zeros(2, 3)).shape == (2, 5, 4)
    assert (is_torch_fx_available(), is_tf_available()) == (True, False)
    assert isinstance(LLAMA_INPUTS_DOCSTRING + TRANSFORMERS_CACHE, str)


def test_star_import_brings_the_old_names_and_spares_the_importers(installed):
    names = run(f"from {LLAMA} import *", math="mine")
    assert {"torch", "nn", "F", "Optional", "LlamaAttention", "LlamaModel", "apply_rotary_pos_emb"} <= names.keys()
    assert names["math"] == "mine" or RELEASE < (4, 48)


@since_five
@pytest.mark.parametrize(
    "use", ["Name()", "Name.from_pretrained('x')", "Name.forward = None", "class Mine(Name): pass\nMine()", "Name['x']"]
)
def test_other_names_raise_when_used(installed, use):
    names = run("from transformers import TransfoXLLMHeadModel as Name\ndef f(x: Name | None): pass")
    assert not isinstance(3, names["Name"])
    with pytest.raises(kvcompat.CompatError, match=r"TransfoXLLMHeadModel was last in transformers 4\.57"):
        run(use, **names)


@since_five
@pytest.mark.parametrize("use", ["bool(_tf_available)", "f'{HUGGINGFACE_CO_PREFIX}/x'"])
def test_removed_constants_have_no_value(installed, use):
    names = run("from transformers.utils.import_utils import _tf_available\nfrom transformers.utils import *")
    with pytest.raises(kvcompat.CompatError, match="was last in"):
        run(use, **names)


@since_five
def test_a_name_is_one_object_wherever_it_comes_from(installed):
    names = run("from transformers import AdamW as one\nfrom transformers.optimization import AdamW as other")
    assert names["one"] is names["other"]


@since_five
def test_vanished_module_imports_until_uninstall(installed):
    names = run("from transformers.deepspeed import is_deepspeed_zero3_enabled\nimport transformers.utils.fx")
    assert names["is_deepspeed_zero3_enabled"]() is False
    kvcompat.uninstall()
    for code in ("import transformers.deepspeed", "from transformers.utils import fx, is_tf_available"):
        with pytest.raises(ImportError):
            run(code)


PROBES = [
    "found = hasattr(utils, 'is_tf_available')",
    "found = getattr(utils, 'is_tf_available', False)",
    "try:\n from transformers.utils import is_tf_available as found\nexcept ImportError:\n found = False",
    "try:\n from transformers import AdamW as found\nexcept KeyError:\n raise\nexcept Exception as e:\n found = False",
    "try:\n with open(path):\n  import transformers.onnx as found\nexcept:\n found = False",
    "try:\n found = utils.is_tf_available\nexcept (AttributeError, ImportError):\n found = False",
    "from contextlib import suppress\nfound = 0\nwith suppress(ImportError):\n from transformers import AdamW as found",
    "import importlib.util\nfound = importlib.util.find_spec('transformers.onnx')",
]


@since_five
@pytest.mark.parametrize("probe", PROBES)
def test_probes_and_fallbacks_see_the_installed_release(installed, probe):
    assert not run(probe, utils=transformers.utils, path=__file__)["found"]


@since_five
@pytest.mark.parametrize(
    "need",
    [
        "found = getattr(utils, 'is_tf_available')",
        "try:\n from transformers.utils import is_tf_available as found\nexcept ImportError:\n raise SystemExit",
        "try:\n from transformers.utils import is_tf_available as found\nfinally:\n pass",
        "try:\n import no_such_module\nexcept ImportError:\n from transformers.utils import is_tf_available as found",
    ],
)
def test_code_with_no_fallback_gets_the_name(installed, need):
    assert run(need, utils=transformers.utils)["found"]() is False


@since_five
def test_under_written_for_probes_find_the_names_that_work():
    kvcompat.install(written_for="4.40")
    assert hasattr(transformers.utils, "is_tf_available")
    assert not hasattr(transformers.optimization, "AdamW")


def test_names_that_never_existed_stay_errors(installed):
    with pytest.raises(ImportError):
        run(f"from {LLAMA} import LlamaAtention")
