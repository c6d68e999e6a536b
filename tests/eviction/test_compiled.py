"""A decoding step as one graph. The graph is run as it was traced, which is quick and needs no C++ compiler."""

import pytest
import torch
import transformers

import kvcompat
from kvcompat import CompatError, H2OCache, SinkCache
from kvcompat.eviction import store
from tests.support.eviction import KINDS, each_kind, feed, one_layer
from tests.support.models import RELEASE, close, generate, padded, tiny, tokens

pytestmark = pytest.mark.skipif(RELEASE[:2] not in ((4, 57), (5, 27)), reason="tracing is slow, and two releases do")


@pytest.fixture
def graphs():
    """A backend, with the graphs that it has been given."""

    def backend(graph, inputs, **options):
        backend.given.append(graph)
        return graph.forward

    backend.given = []
    torch.compiler.reset()
    yield backend
    torch.compiler.reset()


@each_kind
def test_one_graph_from_the_first_tokens_through_eviction_with_padding(make, graphs):
    model, cache, ids = kvcompat.patch(tiny(num_hidden_layers=2)), make(), tokens(30, rows=3)
    mask = torch.ones_like(ids)
    mask[1, :5] = mask[2, 14:17] = 0
    wanted, step = (
        feed(model, make(), ids, (2, *[1] * 25, 3), mask),
        torch.compile(model, backend=graphs, fullgraph=True),
    )
    found = [feed(model, cache, ids[:, :2], 2, mask)]
    for token, is_real in zip(ids.T[2:27], mask.T[2:27], strict=True):
        found.append(
            step(token[:, None].clone(), attention_mask=is_real[:, None].clone(), past_key_values=cache).logits
        )
    assert (cache.seen, cache.counts) == (27, [27, 22, 24])
    found.append(feed(model, cache, ids[:, 27:], 3, mask))
    close(torch.cat(found, 1)[mask == 1], wanted[mask == 1])

    (graph,) = graphs.given
    assert not {"item", "tolist", "cpu", "nonzero", torch.tensor} & {node.target for node in graph.graph.nodes}
    with pytest.raises(CompatError, match="cannot go back"):  # where the padding was is no longer known
        cache.crop(4)


def test_generate_compiles_where_it_would_for_a_static_cache(graphs):
    model, config = kvcompat.patch(one_layer()), transformers.CompileConfig(backend=graphs, mode=None, fullgraph=True)
    config._compile_all_devices = True
    wanted = generate(model, padded(5), 12, past_key_values=KINDS["h2o"]())
    for _ in range(2):
        cache = KINDS["h2o"]()
        assert torch.equal(generate(model, padded(5), 12, past_key_values=cache, compile_config=config), wanted)
    assert (len(graphs.given), cache.seen) == (1, 16)


@pytest.mark.parametrize("make", [lambda: SinkCache(16, 2), lambda: H2OCache(8, 8, rolling=True)])
def test_a_large_budget_grows_and_is_whole_when_compiled(make, graphs, monkeypatch):
    model, ids = kvcompat.patch(one_layer()), tokens(24)
    wanted = feed(model, make(), ids)
    monkeypatch.setattr(store, "_FIRST_SLOTS", 3)
    close(feed(model, make(), ids), wanted)
    cache, step = make(), torch.compile(model, backend=graphs, fullgraph=True)
    feed(model, cache, ids[:, :1])
    assert cache._slots[0].keys.shape[2] == 3
    found = [step(token.view(1, 1).clone(), past_key_values=cache).logits for token in ids[0, 1:]]
    close(torch.cat(found, 1), wanted[:, 1:])
    feed(model, cache := make(), ids[:, :1])
    step(tokens(1), past_key_values=cache)
    assert len(graphs.given) == 1


def test_gives_no_gradients(graphs):
    model, cache = kvcompat.patch(one_layer()), SinkCache(8, 2)
    feed(model, cache, tokens(3), 3)
    with torch.enable_grad():
        logits = torch.compile(model, backend=graphs, fullgraph=True)(tokens(1), past_key_values=cache).logits
        with pytest.raises(RuntimeError, match="no gradients"):
            logits.sum().backward()
