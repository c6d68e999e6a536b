"""What both caches do: batches, copies, precision, memory, and living with the user's hooks."""

import copy

import accelerate
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import kvcompat
from kvcompat.eviction.h2o import H2OCache
from kvcompat.eviction.sink import SinkCache
from tests.support.eviction import CALLS, KINDS, ROTARY, each_kind, feed, one_layer
from tests.support.models import FAMILIES, LAYERS, close, tiny, tokens

IDS = tokens(sum(CALLS))


def check_rows_alone(model, make, mask, calls):
    ids = tokens(mask.shape[1], rows=len(mask))
    together = feed(model, make(), ids, calls, mask)
    for row, real in enumerate(mask.bool()):
        sizes = [int(part.sum()) for part in real.split(calls) if part.any()]
        if sizes:
            close(together[row, real], feed(model, make(), ids[row, real][None], sizes)[0])
    assert together.isfinite().all()


@pytest.mark.parametrize(
    ("family", "kind"), [(family, kind) for family in FAMILIES for kind in KINDS if family in ROTARY or kind == "h2o"]
)
def test_each_row_of_a_padded_batch_is_as_it_would_be_alone(family, kind):
    calls = (9, *[1] * 8, 5, 1, 1)
    mask = torch.ones(3, sum(calls), dtype=torch.long)
    mask[1, :8] = mask[2, :4] = mask[0, 17:20] = 0
    check_rows_alone(kvcompat.patch(one_layer(family)), KINDS[kind], mask, calls)


@each_kind
def test_any_padding(make):
    model = kvcompat.patch(one_layer())
    column = st.sampled_from([(1, 1), (1, 1), (0, 1), (1, 0), (0, 0)])

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(column, min_size=1, max_size=5), min_size=6, max_size=9))
    def check(calls):
        mask = torch.tensor([column for call in calls for column in call]).T
        check_rows_alone(model, make, mask, list(map(len, calls)))

    check()


@each_kind
def test_rows_can_be_repeated_reordered_and_selected(make):
    model, cache, ids = kvcompat.patch(tiny()), make(), tokens(16, rows=2)
    mask = torch.ones_like(ids)
    mask[1, :6] = 0
    wanted = feed(model, make(), ids, (12, 1, 3), mask)[:, 12:]
    feed(model, cache, ids[:, :12], 12, mask)
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 2, 0, 2]))
    cache.batch_select_indices(torch.tensor([True, False, True, True]))
    rows = [1, 0, 1]
    close(feed(model, cache, ids[rows, 12:], (1, 3), mask[rows]), wanted[rows])


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy])
def test_a_copy_goes_its_own_way(make, duplicate):
    model, cache = kvcompat.patch(tiny()), make()
    feed(model, cache, IDS[:, :12], 6)
    cache.note = ["mine"]
    clone = duplicate(cache)
    close(feed(model, cache, IDS[:, 12:18]), feed(model, clone, IDS[:, 12:18]))
    assert clone.note == cache.note
    assert clone.note is not cache.note


@each_kind
def test_nothing_is_left_after_reset_or_on_the_model(make):
    model, cache = kvcompat.patch(tiny()), make()
    stock, wanted = model(IDS).logits, feed(model, make(), IDS[:, :12], 4)
    feed(model, cache, tokens(20, seed=1, rows=2), 5)
    assert not cache.is_whole
    cache.reset()
    assert (cache.seen, cache.is_whole, cache.get_seq_length()) == (0, True, 0)
    assert torch.equal(feed(model, cache, IDS[:, :12], 4), wanted)
    assert torch.equal(model(IDS).logits, stock)


@each_kind
def test_bfloat16(make):
    model, cache = kvcompat.patch(one_layer()), make()
    wanted = feed(model, make(), IDS, CALLS)
    logits = feed(model.to(torch.bfloat16), cache, IDS, CALLS)
    assert cache.key_cache[0].dtype == torch.bfloat16
    assert (logits - wanted).abs().amax(-1).median() < 0.1 < wanted.std()


@each_kind
def test_runs_in_any_autograd_mode_but_gives_no_gradients(make):
    model, cache = kvcompat.patch(tiny()), make()
    wanted = feed(model, make(), IDS[:, :12], 4)
    for start, mode in zip((0, 4, 8), (torch.inference_mode, torch.no_grad, torch.enable_grad), strict=True):
        with mode():
            logits = feed(model, cache, IDS[:, start : start + 4], 4)
        close(logits, wanted[:, start : start + 4])
    with torch.enable_grad(), pytest.raises(kvcompat.CompatError, match="no gradients"):
        logits.sum().backward()


@each_kind
def test_embeddings_hidden_states_and_tuples(make):
    model, cache = kvcompat.patch(tiny()), make()
    embeddings = model.get_input_embeddings()(IDS)
    outputs = model(inputs_embeds=embeddings, past_key_values=make(), output_hidden_states=True)
    logits, returned = model(IDS, past_key_values=cache, return_dict=False)
    close(outputs.logits, logits)
    assert returned is cache
    assert len(outputs.hidden_states) == LAYERS + 1


def test_hooks_and_wrappers_on_the_attention_run():
    model, seen = kvcompat.patch(tiny()), []
    wanted = feed(model, SinkCache(8, 2), IDS, 18)
    first, second, third = (layer.self_attn for layer in model.model.layers)
    first.register_forward_hook(lambda module, args, output: seen.append("hook"))
    stock = second.forward

    def forward(*args, **kwargs):
        seen.append("wrapper")
        return stock(*args, **kwargs)

    second.forward = forward
    accelerate.cpu_offload(third, "cpu")
    close(feed(model, SinkCache(8, 2), IDS, 18), wanted)
    assert seen == ["hook", "wrapper"] * 2


def test_a_hook_may_call_another_model():
    model, other, results = kvcompat.patch(tiny()), tiny(backend="eager"), []
    wanted = feed(model, SinkCache(8, 2), IDS, 17), [other(IDS).logits] * 2
    model.model.layers[1].register_forward_hook(lambda *_: results.append(other(IDS).logits))
    close((feed(model, SinkCache(8, 2), IDS, 17), results), wanted)


def test_what_a_step_returns_and_shows_to_hooks_can_be_trained_on():
    model, cache, seen = kvcompat.patch(one_layer()), SinkCache(8, 2), []
    feed(model, cache, IDS[:, :3], 3)
    seen.append(model.model(IDS[:, 3:4], past_key_values=cache).last_hidden_state)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
    feed(model, cache, IDS[:, 4:5])
    assert [tensor.is_inference() for tensor in seen] == [False, False]


@each_kind
def test_another_default_device(make):
    model, cache, mask = kvcompat.patch(tiny()), make(), torch.ones_like(IDS)
    mask[0, :2] = 0
    with torch.device("meta"):  # it stands for a GPU
        found = feed(model, cache, IDS, CALLS, mask)
        cache.batch_repeat_interleave(2)
        assert cache.key_cache[0].is_cpu
    close(found, feed(model, make(), IDS, CALLS, mask))


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operation allocates."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in args if isinstance(x, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in given:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(("family", "kind"), [*((family, "h2o") for family in FAMILIES), ("llama", "sink")])
def test_a_long_prompt_makes_nothing_as_large_as_its_square(family, kind):
    length = 400
    positions = {"n_positions" if family == "gpt2" else "max_position_embeddings": length}
    model = kvcompat.patch(one_layer(family, "eager", **positions))
    with Largest() as largest:
        model(tokens(length), past_key_values=KINDS[kind]())
    assert 0 < largest.size < length**2


@pytest.mark.parametrize("make", [lambda: SinkCache(200, 4), lambda: H2OCache(100, 100)])
def test_decodes_in_place(make):
    model, cache, ids = kvcompat.patch(one_layer()), make(), tokens(253, rows=3)
    mask = torch.ones_like(ids)
    mask[0, :9] = mask[1, 251:] = 0  # one row began late, and one ends early
    feed(model, cache, ids[:, :250], 250, mask)
    held = dict(vars(cache._slots[0]))
    with Largest() as largest:
        feed(model, cache, ids[:, 250:], 1, mask)
    assert all(vars(cache._slots[0])[name] is tensor for name, tensor in held.items())
    assert held["keys"].shape[2] <= 201
    assert largest.size < held["keys"][0].numel()
