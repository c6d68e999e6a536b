"""The model families that the bridge knows. To add one, describe it and list it here."""

from importlib.util import find_spec
from typing import Any

from kvcompat.bridge.families.base import Family
from kvcompat.bridge.families.falcon import Falcon
from kvcompat.bridge.families.gpt2 import GPT2
from kvcompat.bridge.families.gpt_neox import GPTNeoX
from kvcompat.bridge.families.llama import Llama, Mistral, Phi3, Qwen2
from kvcompat.bridge.families.opt import OPT

_KNOWN = (Llama, Mistral, Qwen2, Phi3, GPTNeoX, OPT, GPT2, Falcon)
FAMILIES = [family() for family in _KNOWN if find_spec(f"transformers.models.{family.name}")]


def family_of(module: Any) -> Family | None:
    """The family, if this module is the decoder in one of its models."""
    return next((family for family in FAMILIES if isinstance(module, family.decoder_class)), None)


def decoders(model: Any) -> list[tuple[Family, Any]]:
    return [(family, module) for module in model.modules() if (family := family_of(module))]
