import pytest

from tests.support.rewriting import assert_left_alone, assert_reported, assert_rewritten, run

OUTPUT = "import transformers\npast = model(ids).past_key_values\n"
BUILT = "from transformers import DynamicCache\ncache = DynamicCache()\n"


@pytest.mark.parametrize(
    "code",
    [
        BUILT + "for chunk in chunks:\n    out = model(chunk, past_key_values=cache)\ncache.crop(-2)\n",
        BUILT + "shapes = [k.shape for k, v, window in cache]\nkeys = cache.layers[0].keys\n",
        BUILT + "cache.crop(keep - cache.get_seq_length())\nlimit = cache.get_max_length()\n",
        OUTPUT + "while True:\n    ids = model(ids, past_key_values=past).logits.argmax(-1)\n",
        OUTPUT + "while True:\n    out = model(ids, past_key_values=past)\n    past = out.past_key_values\n",
        OUTPUT + "for chunk in chunks:\n    model(chunk, past_key_values=past)\n",
        OUTPUT + "n = past.get_seq_length() if isinstance(past, Cache) else past[0][0].shape[2]\n",
        OUTPUT + "k = past.key_cache[0] if hasattr(past, 'key_cache') else past.layers[0].keys\n",
        OUTPUT + "n = past[0][0].shape[2]  # kvcompat: ignore\n",
        "def evict(past_key_values):\n    return past_key_values[0].shape, past_key_values[0][0]\n",
        "import transformers\nimage = image.crop(box)\npast = history[0][0].shape[2]\n",
        "import transformers\nclass PagedCache:\n    def first(self):\n        return self.key_cache[0]\n",
        "import transformers\ntheta = args.rope_theta\n",
        "import jax\nn = model(ids).past_key_values[0][0].shape[2]\n",
        "try:\n    from transformers import SinkCache\nexcept ImportError:\n    SinkCache = None\n",
    ],
)
def test_near_misses(code):
    assert_left_alone(code)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("n = past[3][1].size(-2)", "n = past.get_seq_length(3)"),
        ("n = past[0][0].size()[2]", "n = past.get_seq_length()"),
        ("heads = past[0][0].shape[1]", "heads = as_pairs(past)[0][0].shape[1]"),
        ("print(f'é {past[0][0].shape[2]}')", "print(f'é {past.get_seq_length()}')"),
        ("other = past\nk, v = other[0]", "k, v = as_pairs(other)[0]"),
        ("keys, values = zip(*past)", "zip(*as_pairs(past))"),
        ("past[1] = k, v", "write_layer(past, 1, (k, v))"),
        ("model(ids, past_key_values=past[:2])", "past_key_values=as_cache(as_pairs(past)[:2])"),
        ("inputs = {'past_key_values': [(k.cpu(), v.cpu()) for k, v in past]}", "as_cache([(k.cpu(), v.cpu())"),
        ("def f(kv):\n    return kv[0][0].shape[2]\nf(past)", "return kv.get_seq_length()"),
        ("small = policy(past)\nn = small[0][0].shape[2]", "n = as_pairs(small)[0][0].shape[2]"),
        ("model(ids, past_key_values=prefix.split(2))", "as_cache(prefix.split(2))"),
        ("as_pairs = 1\nk, v = past[0]", "kvcompat_as_pairs(past)[0]"),
        ("past.crop(max_length=n)", "crop_cache(past, n)"),
        ("if len(past.key_cache) <= i: pass", "len(as_pairs(past)) <= i"),
        ("past.key_cache[i] = k", "keep_all_tokens(past).layers[i].keys = k"),
    ],
)
def test_rewrites(old, new):
    assert_rewritten(f"{OUTPUT}{old}\n", new)


@pytest.mark.parametrize(
    "result",
    [
        "tuple(tuple(t[:, :, 1:] for t in layer) for layer in past_key_values)",
        "tuple(map(lambda layer: (layer[0][:, :, 1:], layer[1][:, :, 1:]), past_key_values))",
        "[layer for layer in past_key_values if wanted(layer)]",
    ],
)
def test_a_function_that_returned_a_cache_still_does(result):
    assert_rewritten(f"import transformers\ndef f(past_key_values):\n    return {result}\n", "return as_cache(")


@pytest.mark.parametrize("item", ["(k.shape, v.shape)", "(k.norm(), v.norm())", "(k[0, 0], v[0, 0])", "k"])
def test_a_summary_does_not_become_a_cache(item):
    code = f"import transformers\ndef f(past_key_values):\n    return [{item} for k, v in past_key_values]\n"
    assert "as_cache" not in assert_rewritten(code, "as_pairs(past_key_values)")


def test_a_cache_is_followed_through_attributes():
    code = """
        import transformers
        class Chat:
            def step(self, ids):
                self.memory = self.model(ids, past_key_values=self.memory).past_key_values
            def trim(self):
                self.memory = [(k[:, :, 1:], v[:, :, 1:]) for k, v in self.memory]
    """
    assert_rewritten(code, "past_key_values=as_cache(self.memory)", "in as_pairs(self.memory)")


def test_a_snapshot_does_not_grow_with_the_cache():
    code = (
        OUTPUT + "n = past[0][0].size(2)\nsaved.append(past)\npast = model(ids, past_key_values=past).past_key_values\n"
    )
    assert_rewritten(code, "saved.append(as_cache(past))")


def test_a_statement_is_not_taken_for_dead_because_of_its_comprehension():
    assert "facts += [" in run(BUILT + "def f(facts):\n    facts += [k.shape for k in cache.key_cache]\n").code


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        ("for c in choices:\n    scores.append(model(c, past_key_values=past).logits)", "used again"),
        (
            "def f():\n    p = model(a).past_key_values\n    o = model(b, past_key_values=p)\n    return o, p[0][0]",
            "used again",
        ),
        ("for k, v, cross_k, cross_v in past: pass", "more than a key and a value"),
        ("past[0][0] = k", "in parts"),
        ("if isinstance(past, tuple): evict(past)", "no longer a tuple"),
        ("past.key_cache = []", "ignore a `key_cache` list"),
        ("past.key_cache.append(k)", "ignore a `key_cache` list"),
        ("n = getattr(past, 'seen_tokens', 0)", "no longer have `seen_tokens`"),
        ("def f():\n    past.key_cache[0] = k\n    return past.seen_tokens", "this project evicts"),
        ("cache = transformers.SinkCache(8, 2)", "`SinkCache` is gone"),
        ("import transformers.generation.beam_search", "beam_search` is gone"),
        ("from transformers.deepspeed import HfDeepSpeedConfig\nHfDeepSpeedConfig(settings)", "is gone"),
        ("class Mine(transformers.Cache): pass", "layer objects"),
        ("model.greedy_search(ids)", "`greedy_search` is gone"),
        ("config.rope_scaling['factor'] = 2", "changing `rope_scaling`"),
        (
            "def prepare_inputs_for_generation(self, input_ids, past_key_values):\n    return input_ids[:, -1:]",
            "empty cache",
        ),
        ("while True:\n    inputs = model.prepare_inputs_for_generation(ids, **kw)", "no longer crops"),
    ],
)
def test_reports(old, reason):
    assert_reported(f"{OUTPUT}{old}\n", reason)


@pytest.mark.parametrize("code", [BUILT + "cache.crop(5)\n", "import transformers\nbase = config.rope_theta\n"])
def test_what_still_works_on_the_target_is_left_alone(code):
    assert_left_alone(code, target=(4, 57))
    assert_rewritten(code, "from kvcompat.helpers import")


def test_the_reported_line_is_right_before_and_after_the_rewrite():
    outcome = run(OUTPUT + "k, v = past[0]\n\n@decorated\ndef f():\n    pass\n    past.key_cache = []\n")
    (finding,) = outcome.findings
    assert finding.line == 8
    assert outcome.code.splitlines()[finding.new_line - 1] == "    past.key_cache = []"


def test_a_model_that_extends_tuples_itself_is_reported():
    code = """
        from transformers import PreTrainedModel
        class Model(PreTrainedModel):
            def forward(self, input_ids, past_key_values=None):
                return k if past_key_values is None else torch.cat([past_key_values[0][0], k], 2)
    """
    assert_reported(code, "tuple cache of its own")


def test_a_model_that_generates_gets_the_mixin():
    code = """
        from transformers import PreTrainedModel
        class M(PreTrainedModel):
            def prepare_inputs_for_generation(self, x): ...
    """
    assert_rewritten(code, "class M(PreTrainedModel, GenerationMixin):")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("kept[name] = past\nn = kept[name][0][0].shape[2]", "n = kept[name].get_seq_length()"),
        ("kept.append(past)\nfor one in kept:\n    k, v = one[0]", "k, v = as_pairs(one)[0]"),
        ("kept[name] = past\nfor _, one in kept.items():\n    k, v = one[0]", "k, v = as_pairs(one)[0]"),
        ("kept = [model(x).past_key_values for x in xs]\nk, v = kept.pop()[0]", "as_pairs(kept.pop())[0]"),
        ("kept[a] = past\nk, v = past[0]\np = kept[b]\nmodel(x, past_key_values=p)", "past_key_values=as_cache(p))"),
        ("kept[a] = past\nk, v = past[0]\nmodel(x, past_key_values=kept[b])", "past_key_values=as_cache(kept[b])"),
    ],
)
def test_a_cache_is_followed_through_containers(old, new):
    assert_rewritten(f"{OUTPUT}{old}\n", new)


def test_a_prefix_that_stays_in_a_container_is_reported_unless_it_is_replaced():
    code = f"{OUTPUT}kept[name] = past\ndef ask(name):\n    out = model(ids, past_key_values=kept[name])\n"
    assert_reported(code, "used again")
    assert_left_alone(f"{code}    kept[name] = out.past_key_values\n")


SINKS = "from transformers import SinkCache\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lm.generate(x, past_key_values=SinkCache(8, 2))", "kvcompat.SinkCache(8, 2, config=lm.config)"),
        ("def f(self):\n    c = SinkCache(8, 2)\n    self.model(x, past_key_values=c)", "config=self.model.config"),
        ("def f(c: SinkCache):\n    return isinstance(c, SinkCache)", "isinstance(c, kvcompat.SinkCache)"),
    ],
)
def test_sink_caches(old, new):
    assert "transformers" not in assert_rewritten(f"{SINKS}{old}\n", new, "import kvcompat\n")


@pytest.mark.parametrize(
    "old",
    [
        "c = SinkCache(8, 2)\nmodel = load()\nmodel(x, past_key_values=c)",
        "c = SinkCache(8, 2)\nmodel(x, past_key_values=c)\ndraft_model(x, past_key_values=c)",
        "c = SinkCache(8, 2)\nchat(x, past_key_values=c)",
        "kinds = {'sink': SinkCache}",
        "class Mine(SinkCache): pass",
    ],
)
def test_sink_caches_whose_model_is_in_doubt(old):
    assert_reported(f"{SINKS}{old}\n", "`SinkCache` is gone")


@pytest.mark.parametrize(
    "code",
    [
        "from ...cache_utils import Cache\nimport transformers\ndef f(cache: Cache):\n    return cache.key_cache[0]\n",
        """
        from transformers import PreTrainedModel
        class M(PreTrainedModel, MyGenerationMixin):
            def prepare_inputs_for_generation(self, x): ...
        """,
        "import transformers\npast_seen_tokens = cache.get_seq_length()\nis_short = cache.get_max_length() < 9\n",
        """
        from transformers import PreTrainedConfig
        class Config(PreTrainedConfig):
            rope_theta: float = 100.0
        def base(config: Config):
            return config.rope_theta
        """,
        """
        from transformers import Cache, PreTrainedModel
        class Block(PreTrainedModel):
            def __init__(self):
                self.attn = Attention()
            def forward(self, hidden_states, layer_past=None):
                return self.attn(hidden_states, cache=layer_past)
        """,
    ],
)
def test_code_for_the_newest_release_is_left_alone(code):
    assert_left_alone(code)


def test_a_comment_never_lands_in_the_middle_of_a_line():
    assert_reported(OUTPUT + "x = 1; past.key_cache = []; past.value_cache = []\n", "ignore a `key_cache` list")


def test_an_import_does_not_part_a_comment_from_its_function():
    code = """
        def f(past_key_values):
            past_key_values.key_cache = []
        def g(past_key_values):
            return [*past_key_values]
    """
    assert run(code).code.startswith("from kvcompat.helpers import as_pairs\n\n\n# TODO(kvcompat)")
