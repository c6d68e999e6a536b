"""Run a fixture on tiny seeded models, and record what it gave.

`python tests/migrate/run/lab.py` re-records the fixtures that were written for the host.
"""

import json
import re
import sys
import zlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
INSTALLED = tuple(int(part) for part in transformers.__version__.split(".")[:2])
FIXTURES = {path.stem: path for path in sorted((HERE / "fixtures").glob("*.py"))}

_SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0, "tie_word_embeddings": False}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64, "rope_theta": 500.0}
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "gemma": {**_LLAMA, "head_dim": 8, "hidden_act": "gelu_pytorch_tanh"},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 500, "max_position_embeddings": 64},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "max_position_embeddings": 64},
}


def release_of(name):
    return tuple(map(int, re.search(r'RELEASE = "(\d+)\.(\d+)"', FIXTURES[name].read_text()).groups()))


def recording(name):
    return HERE / "recordings" / f"{name}.json"


class Lab:
    """What a fixture is handed. It notes how many tokens the cache held after each call of a model."""

    prompt = torch.from_numpy(np.random.RandomState(0).randint(2, 64, (1, 12)))

    def __init__(self, backend, cleanup):
        self.backend, self.cleanup, self.calls = backend, cleanup, []

    def model(self, family, cls=None, backend=None, edit=None, **settings):
        config = transformers.AutoConfig.for_model(family, **{**_SIZES, **_TOKENS, **_FAMILIES[family], **settings})
        config._attn_implementation = backend or self.backend
        if edit:
            edit(config)
        model = (cls or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])(config).eval()
        for name, weight in model.named_parameters():
            random = np.random.RandomState(zlib.crc32(name.replace("embed_out", "lm_head").encode()))
            is_gain = "norm" in name and name.endswith("weight")
            weight.data = torch.from_numpy(random.standard_normal(weight.shape) * 0.25 + is_gain).float()
        model.register_forward_hook(self._note)
        return model

    def _note(self, model, inputs, output):
        cache = output[1]
        keys = cache.layers[0].keys if hasattr(cache, "layers") else cache[0][0]
        is_sliding = getattr(model.config, "sliding_window", None) and type(model).__name__.startswith("Mistral")
        # A stock sliding layer counts what it has dropped.
        held = cache.get_seq_length() if is_sliding and hasattr(cache, "layers") else keys.shape[-2]
        self.calls.append(held)

    def restore_later(self, owner, name):
        self.cleanup.callback(setattr, owner, name, vars(owner)[name])

    def generate(self, model, padded=False, **options):
        ids = self.prompt
        if padded:
            ids = torch.cat([ids, ids.flip(1) * (torch.arange(12) > 2)])
        settings = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, **options}
        return model.generate(ids, attention_mask=(ids != 0).long(), **settings)[:, 12:].tolist()

    def loop(self, model, between=lambda cache: cache):
        step, cache, tokens = self.prompt, None, []
        for _ in range(10):
            output = model(step, past_key_values=cache, use_cache=True)
            step, cache = output.logits[:, -1:].argmax(-1), between(output.past_key_values)
            tokens.append(int(step))
        return tokens


def execute(code, backend="eager"):
    with ExitStack() as cleanup, torch.no_grad():
        # On tensors this small, threads only wait for each other, and on a busy machine for many times as long.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        # transformers reads the source of a model's class, so this has to be a real module.
        path = Path(cleanup.enter_context(TemporaryDirectory()), "kvcompat_fixture.py")
        path.write_text(code)
        module = sys.modules[path.stem] = ModuleType(path.stem)
        module.__file__ = str(path)
        cleanup.callback(sys.modules.pop, path.stem)
        exec(compile(code, path, "exec"), vars(module))
        lab = Lab(backend, cleanup)
        return json.loads(json.dumps({**module.run(lab), "cache_lengths": lab.calls}))


if __name__ == "__main__":
    for name, path in FIXTURES.items():
        if release_of(name) == INSTALLED:
            lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in execute(path.read_text()).items())
            recording(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(f"recorded {name}")
