"""Removed names that old code uses as it is imported or built, written afresh."""

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any, TypedDict

import torch
import transformers
from packaging.version import Version
from transformers import activations, utils

from kvcompat.legacy import beams
from kvcompat.legacy.rope import default_frequencies

_TORCH = Version(Version(torch.__version__).base_version)


class LossKwargs(TypedDict, total=False):
    num_items_in_batch: Any


def check_model_inputs(forward: Any = None, **options: Any) -> Any:
    """It was split in two, and could be applied with or without a call."""
    from transformers.utils.output_capturing import capture_outputs

    if forward is None:
        return functools.partial(check_model_inputs, **options)
    return utils.generic.merge_with_config_defaults(capture_outputs(forward, **options))


def get_embed_positions(embed_positions: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
    return embed_positions.to(position_ids.device).repeat(len(position_ids), 1, 1)


class MaxNewTokensCriteria(transformers.MaxLengthCriteria):
    def __init__(self, start_length: int, max_new_tokens: int) -> None:
        super().__init__(start_length + max_new_tokens)
        self.start_length, self.max_new_tokens = start_length, max_new_tokens


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


# Each maker gets the match of its pattern on "module:name".
_MAKERS: dict[str, Callable[[re.Match[str]], Any]] = {
    r".*:\w+_(DOCSTRING|EXAMPLE|SAMPLE|FOR_DOC)|.*:\w*_EXPECTED_\w+": lambda _: "",
    r".*:\w+_ARCHIVE_LIST": lambda _: [],
    r".*:\w+_ARCHIVE_MAP": lambda _: {},
    r"(.*):logger": lambda match: utils.logging.get_logger(match[1]),
    r".*:is_(torch_fx|torch_sdpa|torch_compile|torchdynamo|torch_bf16_cpu|safetensors)_available": lambda _: _constant(
        True
    ),
    r".*:is_(tf|flax|tf2onnx|keras_nlp|tensorflow_\w+)_available": lambda _: _constant(False),
    r".*:is_(tf|jax|tf_symbolic)_tensor": lambda _: _constant(False),
    r".*:is_(auto_gptq|decord|eetq|ftfy|jieba|natten|quanto|torchdistx)_available": (
        lambda match: _constant(importlib.util.find_spec(match[1]) is not None)
    ),
    r".*:is_torch_bf16_available": lambda _: utils.is_torch_bf16_gpu_available,
    r".*:is_flash_attn_available": lambda _: utils.is_flash_attn_2_available,
    r".*:is_flash_attn_greater_or_equal_2_10": lambda _: functools.partial(utils.is_flash_attn_greater_or_equal, "2.1"),
    r".*:is_torch_tpu_available": lambda _: lambda check_device=True: utils.is_torch_xla_available(check_device),
    r".*:_?is_torch_greater_or_equal_than_(\d+)_(\d+)": lambda match: Version(".".join(match.groups())) <= _TORCH,
    r".*:is_torch_less_than_1_11|.*:is_torch_1_8_0": lambda _: False,
    r".*:parsed_torch_version_base": lambda _: _TORCH,
    r".*:(TRANSFORMERS|HUGGINGFACE_HUB|PYTORCH_\w+)_CACHE|.*:default_cache_path": lambda _: (
        utils.hub.constants.HF_HUB_CACHE
    ),
    r".*:send_example_telemetry": lambda _: _constant(None),
    r".*:sanitize_code_revision": lambda _: lambda name, revision, trust_remote_code: revision,
    r".*:use_kernel_func_from_hub": lambda _: transformers.integrations.use_kernel_forward_from_hub,
    r".*:cached_property": lambda _: functools.cached_property,
    r".*:LossKwargs|.*:KwargsForCausalLM": lambda _: LossKwargs,
    r".*:check_model_inputs": lambda _: check_model_inputs,
    r".*:isin_mps_friendly": lambda _: lambda elements, test_elements: torch.isin(elements, test_elements),
    r".*:get_parameter_(dtype|device)": lambda match: getattr(transformers.PreTrainedModel, match[1]).fget,
    r".*:PytorchGELUTanh": lambda _: activations.GELUTanh,
    r".*:SiLUActivation": lambda _: torch.nn.SiLU,
    r".*:AutoModelForVision2Seq": lambda _: transformers.AutoModelForImageTextToText,
    r".*:_compute_default_rope_parameters": lambda _: default_frequencies,
    r".*:(BeamHypotheses|Beam(Search)?Scorer|HammingDiversityLogitsProcessor)": lambda match: vars(beams)[match[1]],
    r".*:MaxNewTokensCriteria": lambda _: MaxNewTokensCriteria,
    r".*:get_embed_positions": lambda _: get_embed_positions,
}


def find(module: str, name: str, default: Any) -> Any:
    for pattern, make in _MAKERS.items():
        if match := re.fullmatch(pattern, f"{module}:{name}"):
            return make(match)
    return default
