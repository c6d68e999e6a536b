"""What a turn and prompt lookup cost on SmolLM2-135M. `scripts/tox run -e benchmark-generate` runs it."""

import argparse
import copy
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvcompat
from benchmarks.bridge import MODEL, Timed, load, report, take_turns

HISTORY, TURN, ANSWER = 2000, 32, 16
COPIED, DRAFTS = 96, 10


def timed(action: Callable[[], list[int]]) -> Timed:
    start = time.process_time()
    tokens = action()
    return (time.process_time() - start) / len(tokens), str(tokens)


def turn(model: Any, rounds: int) -> None:
    ids = torch.randint(100, 40_000, (1, HISTORY + TURN), generator=torch.Generator().manual_seed(0))
    patched = kvcompat.patch(copy.deepcopy(model))
    cache = patched(ids[:, :HISTORY], past_key_values=transformers.DynamicCache(), logits_to_keep=1).past_key_values

    def generated() -> list[int]:
        options = {"max_new_tokens": ANSWER, "do_sample": False, "eos_token_id": None}
        return patched.generate(ids, past_key_values=cache, **options)[0, -ANSWER:].tolist()

    def by_hand() -> list[int]:
        new, tokens = ids[:, HISTORY:], []
        for _ in range(ANSWER):
            new = model(new, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            tokens.append(new.item())
        return tokens

    def from_history(action: Callable[[], list[int]]) -> Timed:
        before = copy.deepcopy(vars(cache))
        result = timed(action)
        vars(cache).update(before)
        return result

    pairs = take_turns(lambda: from_history(generated), lambda: from_history(by_hand), rounds)
    report(f"a turn after {HISTORY} tokens / its bare forward calls", pairs)


def lookup(model: Any, rounds: int) -> None:
    tokenizer, patched = transformers.AutoTokenizer.from_pretrained(MODEL), kvcompat.patch(copy.deepcopy(model))
    code = inspect.getsource(take_turns)
    ids = tokenizer(f"{code}\n\n{code}\n\n{code[:12]}", return_tensors="pt").input_ids

    def decode(model: Any, drafts: int | None) -> Timed:
        options = {"max_new_tokens": COPIED, "do_sample": False, "prompt_lookup_num_tokens": drafts}
        return timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -COPIED:].tolist())

    ours, plain = (lambda: decode(patched, DRAFTS)), (lambda: decode(model, None))
    report("prompt lookup / plain greedy decoding", take_turns(ours, plain, rounds // 3))
    report("the host's prompt lookup / plain", take_turns(lambda: decode(model, DRAFTS), plain, rounds // 3))
    report("prompt lookup / the host's", take_turns(ours, lambda: decode(model, DRAFTS), rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    torch.set_num_threads(1)
    with torch.no_grad():
        for part in (turn, lookup):
            part(load(), parser.parse_args().rounds)
