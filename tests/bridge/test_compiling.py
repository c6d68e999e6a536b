"""`torch.compile` on stock and on bridged models."""

import pytest
import torch

import kvcompat
from tests.support.models import RELEASE, close, fed, old_code, tiny, tokens

# The tracer is slow, and what it meets is kvcompat's own code. So these run on a few releases, and on every torch.
pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def _fresh_tracer():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


@pytest.mark.parametrize("prepare", [lambda model: model, kvcompat.patch], ids=["installed", "patched"])
def test_a_stock_model_has_as_many_graphs_as_without_kvcompat(prepare):
    def run(model):
        torch.compiler.reset()
        graphs = []
        step = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
        return step(tokens(5), use_cache=False).logits.tolist(), len(graphs)

    wanted = run(tiny(num_hidden_layers=1))
    kvcompat.install()
    assert run(prepare(tiny(num_hidden_layers=1))) == wanted


@pytest.mark.skipif(RELEASE < (4, 57), reason="generate does not yet compile on a CPU")
def test_generate_compiles_its_own_steps(installed):
    from transformers import CompileConfig

    model, how = tiny(num_hidden_layers=1), CompileConfig(backend="eager", mode=None)
    how._compile_all_devices = True
    got = model.generate(tokens(5), max_new_tokens=3, cache_implementation="static", compile_config=how)
    assert torch.equal(got, model.generate(tokens(5), max_new_tokens=3))
    assert hasattr(model, "_compiled_call")


@pytest.mark.skipif(RELEASE < (4, 57), reason="earlier releases do not compile whole")
def test_a_model_compiles_whole_once_its_old_code_has_gone(installed):
    model = old_code("position_shift").convert(tiny(num_hidden_layers=1))
    wanted = model(tokens(5)).logits
    del model.model.layers[0].self_attn.forward
    close(compiled(model, fullgraph=True)(tokens(5), use_cache=False).logits, wanted)


def whole(model):
    model.compile(backend="eager")


def forward(model):
    model.forward = compiled(model.forward)


def layers(model):
    for layer in model.model.layers:
        layer.compile(backend="eager")


def attention(model):
    for layer in model.model.layers:
        layer.self_attn.compile(backend="eager")


def layers_forwards(model):
    for layer in model.model.layers:
        layer.forward = compiled(layer.forward)


def attentions_forwards(model):
    for layer in model.model.layers:
        layer.self_attn.forward = compiled(layer.self_attn.forward)


def wrapped_layers(model):
    model.model.layers = torch.nn.ModuleList(map(compiled, model.model.layers))


def with_attention(fixture):
    return lambda: old_code(fixture).convert(tiny(num_hidden_layers=2))


def with_outer(part):
    return lambda: old_code("tuple_outer").convert(tiny(num_hidden_layers=2), None, parts=(part,))


OLD = {name: with_attention(name) for name in ("heavy_hitter", "after_stock")}
OLD |= {part: with_outer(part) for part in ("layer", "decoder")}


@pytest.mark.parametrize(
    ("old", "compile_"),
    [
        *(("heavy_hitter", how) for how in (whole, forward, layers, attention)),
        ("after_stock", attentions_forwards),
        *(("layer", how) for how in (layers, wrapped_layers)),
        *(("decoder", how) for how in (layers, layers_forwards)),
    ],
)
def test_old_code_gives_the_same_when_compiled(old, compile_, installed):
    def run(model):
        first = model(tokens(9), use_cache=True)
        second = model(tokens(1, 1), past_key_values=first.past_key_values, use_cache=True)
        return second.logits, second.past_key_values[1]

    wanted, model = run(OLD[old]()), OLD[old]()
    compile_(model)
    close(run(model), wanted)
    assert fed(model) == [9, 1]
