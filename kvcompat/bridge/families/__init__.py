"""The decoder families. A standard one needs no code here; the others are listed with what differed."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kvcompat.bridge.families.alibi import Bloom, Mpt
from kvcompat.bridge.families.base import Family
from kvcompat.bridge.families.falcon import Falcon
from kvcompat.bridge.families.gpt2 import GPT2
from kvcompat.bridge.families.gpt_bigcode import GPTBigCode
from kvcompat.bridge.families.gpt_neox import GPTNeoX, GPTNeoXJapanese
from kvcompat.bridge.families.gptj import GPTJ, CodeGen, GPTNeo
from kvcompat.bridge.families.llama import Llama, Mistral, Phi3
from kvcompat.bridge.families.opt import OPT, XGLM, BioGpt
from kvcompat.host.structure import family_in, family_of_class
from kvcompat.legacy.imports.install import for_each_module

_SPECIAL: dict[str, type[Family]] = {
    "biogpt": BioGpt,
    "bloom": Bloom,
    "codegen": CodeGen,
    "falcon": Falcon,
    "gpt2": GPT2,
    "gpt_bigcode": GPTBigCode,
    "gpt_neo": GPTNeo,
    "gpt_neox": GPTNeoX,
    "gpt_neox_japanese": GPTNeoXJapanese,
    "gptj": GPTJ,
    "llama": Llama,
    "mistral": Mistral,
    "mpt": Mpt,
    "opt": OPT,
    "phi3": Phi3,
    "qwen2": Llama,
    "xglm": XGLM,
}


@cache
def family_named(name: str) -> Family:
    return _SPECIAL.get(name, Family)(name)


def for_each_family(visit: Callable[[Family], None]) -> None:
    """Each one whose modeling module has been imported, and each new one until `uninstall`."""
    for_each_module(lambda module: visit(family_named(name)) if (name := family_in(module)) else None)


def family_of(module: Any) -> Family | None:
    """The family, if this module is the decoder in one of its models."""
    name = family_of_class(module.__class__)
    return family_named(name) if name else None


def families_behind(cls: type) -> list[Family]:
    """Those whose modeling modules define this class or its bases."""
    return [family_named(name) for name in dict.fromkeys(family_in(base.__module__) for base in cls.__mro__) if name]


def decoders(model: Any) -> list[tuple[Family, Any]]:
    return [(family, module) for module in model.modules() if (family := family_of(module))]
