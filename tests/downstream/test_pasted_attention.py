"""An old release's attention forward, assigned to the stock class as research code does, against the stock model."""

import ast
import copy
import math
from contextlib import suppress

import pytest
import torch

import kvcompat
from kvcompat.bridge.families import decoders
from tests.support import census
from tests.support.models import close, generate, padded

CASES = [
    (release, family)
    for release, families in {
        "4.34.0": "biogpt bloom codegen gpt_bigcode gpt_neo gpt_neox_japanese gptj mpt persimmon xglm",
        "4.41.2": "cohere gemma jetmoe mixtral olmo phi qwen2_moe stablelm starcoder2",
        "4.47.1": "bloom codegen gpt_neox_japanese gptj granite nemotron olmoe",
        "4.57.6": "biogpt gemma3_text gpt_bigcode gpt_oss lfm2 llama4_text mpt qwen3 qwen3_moe",
    }.items()
    for family in families.split()
]


def pasted(path, family):
    """The forward, in a module that imports what it needs from the host's modeling module."""
    classes = (node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef))
    body = next(cls for cls in classes if cls.name == family.attention_class.__name__).body
    forward = next(node for node in body if getattr(node, "name", "") == "forward")
    forward.decorator_list, forward.returns = [], None
    for argument in (node for node in ast.walk(forward) if isinstance(node, ast.arg)):
        argument.annotation = None
    scope = {"__name__": "pasted", "math": math}
    exec(compile(ast.Module([forward], []), "pasted.py", "exec"), scope)
    for name in {node.id for node in ast.walk(forward) if isinstance(node, ast.Name)} - scope.keys():
        with suppress(ImportError):  # a variable of its own
            exec(f"from {family.modeling.__name__} import {name}", scope)
    return scope["forward"]


@pytest.mark.parametrize(("release", "name"), CASES)
def test_pasted_forward_decodes_as_the_stock_model_does(release, name, old_releases):
    model = copy.deepcopy(census.build(name))
    model.set_attn_implementation("eager")
    options = {"return_dict_in_generate": True, "output_scores": True}
    wanted = generate(model, padded(), 4, use_cache=False, **options)

    family, fed = decoders(model)[0][0], []
    forward = pasted(
        old_releases / release / "transformers/models" / family.name / f"modeling_{family.name}.py", family
    )
    attentions = [module for module in model.modules() if isinstance(module, family.attention_class)]
    for module in attentions:
        module.forward = forward.__get__(module)
    attentions[0].register_forward_hook(lambda module, args, output: fed.append(first_tensor(output).shape[1]))
    got = generate(kvcompat.patch(model, written_for=release), padded(), 4, **options)
    assert fed == [10, 1, 1, 1]
    assert torch.equal(got.sequences, wanted.sequences)
    close(got.scores, wanted.scores)


def first_tensor(output):
    return output if torch.is_tensor(output) else first_tensor(output[0])
