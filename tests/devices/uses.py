"""Old code on two devices. `python -m tests.devices.uses` records what a token costs on each method's own release."""

import json
from collections import Counter
from pathlib import Path

import accelerate
import torch
import transformers

from tests.devices import mock
from tests.support import conventions, scenarios
from tests.support.models import LAYERS, VOCABULARY, generate, padded, tokens

RECORDING = Path(__file__).with_name("costs.json")

#: Each method's release, and how to build it.
METHODS = {name: (scenarios.OWN_RELEASE, it.build) for name, it in (scenarios.METHODS | scenarios.VARIANTS).items()} | {
    name: (it.release, lambda it=it: it.build("llama")) for name, it in conventions.METHODS.items()
}


def spread(model):
    """As `device_map` does it: the first layer and the embeddings on one device, and the rest on the other."""
    stack = next(name for name, part in model.named_modules() if isinstance(part, torch.nn.ModuleList))
    decoder = stack.rpartition(".")[0]
    parts = [f"{decoder}.{name}" for name, _ in model.get_submodule(decoder).named_children()]
    parts += [name for name, _ in model.named_children() if not decoder.startswith(name)]
    places = {name: int(name.endswith(("norm", "ln_f"))) for name in parts if name != stack}
    places |= {f"{stack}.{index}": min(index, 1) for index in range(LAYERS)}
    device_map = {name: f"mock:{index}" for name, index in places.items()}
    # accelerate takes any item of a set for the main device, which among the numbers of GPUs is the first.
    return accelerate.dispatch_model(model, device_map, "mock:0", skip_keys=model._skip_keys_device_placement)


def left_padded(model, count):
    generate(model, padded().to(mock.FIRST), count, eos_token_id=VOCABULARY)


def beams(model, count):
    generate(model, padded().to(mock.FIRST), count, eos_token_id=VOCABULARY, num_beams=2)


def loop(model, count):
    step, past = tokens(10).to(mock.FIRST), None
    for _ in range(count):
        outputs = model(step, past_key_values=past, use_cache=True)
        step, past = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values


USES = left_padded, loop, beams


@torch.no_grad()
def cost_of_a_token(build, use):
    """The waits and uploads between the fourth step and the fifth, by their line."""
    model, counts = spread(build()), []
    model.get_input_embeddings().register_forward_hook(lambda *_: counts.append(Counter(mock.events)))
    use(model, 5)
    return counts[4] - counts[3]


def totals(events):
    return {kind: sum(count for (it, _), count in events.items() if it == kind) for kind in ("wait", "upload")}


if __name__ == "__main__":
    costs = json.loads(RECORDING.read_text())
    with mock.devices():
        for name, (release, build) in METHODS.items():
            for use in USES[: 3 if name in scenarios.METHODS else 2] if release == transformers.__version__ else ():
                try:
                    costs[f"{name}-{use.__name__}"] = totals(cost_of_a_token(build, use))
                except (RuntimeError, ValueError) as error:
                    print(f"{name}-{use.__name__} does not run on its own release: {error}")
    RECORDING.write_text(
        "{\n" + ",\n".join(f'  "{name}": {json.dumps(it)}' for name, it in sorted(costs.items())) + "\n}\n"
    )
