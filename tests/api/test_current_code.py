"""Code that works on the host gives the same bits after `install`, after `patch`, and beside old code."""

import pytest
import torch

import kvcompat
from tests.support.models import RELEASE, fed, generate, old_code, tiny, tokens

pytestmark = pytest.mark.skipif(RELEASE < (5, 12), reason="the fixture is written for later releases")

DECODERS = "llama", "mistral", "gemma2", "gpt2"
CASES = [
    *((family, "generating", option) for family in ("llama", "gemma2") for option in ("static", "chunks", "guidance")),
    *(("llama", "generating", option) for option in ("penalties", "uncached", "lookup", "early_exit")),
    *((family, "generating", it) for family in (*DECODERS, "lfm2", "t5") for it in ("greedy", "sampled", "beams")),
    *((family, use) for family in (*DECODERS, "lfm2", "t5") for use in ("loop", "hooked", "saving")),
    *((family, use) for family in (*DECODERS, "lfm2") for use in ("own_cache", "second_turn")),
    *((family, use) for family in DECODERS for use in ("iterating", "cropping")),
    *((family, use) for family in ("llama", "t5") for use in ("training", "reloading")),
    ("llama", "compiled"),
    ("vision", "two_turns_about_an_image"),
    *(("llama", "adapted", method) for method in ("lora", "prompt", "prefix")),
]


def installed(build):
    kvcompat.install()
    return build()


def patched(build):
    return kvcompat.patch(build())


def beside_old_code(build):
    kvcompat.install(written_for={"old_heavy_hitter": "4.33"})
    old = old_code("heavy_hitter").convert(tiny())
    generate(old, tokens(4), 2)
    assert fed(old) == [4, 1]
    return build()


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_same_bits(case):
    family, use, *arguments = case
    if use == "adapted":
        pytest.importorskip("peft")

    def run(prepare):
        code = old_code("current")
        model = prepare(code.build_vision if family == "vision" else lambda: code.build(family))
        try:
            return plain(getattr(code, use)(model, *arguments))
        finally:
            kvcompat.uninstall()

    wanted = run(lambda build: build())
    for prepare in (installed, patched, beside_old_code):
        assert run(prepare) == wanted, prepare.__name__
