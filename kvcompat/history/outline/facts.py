"""What one release's modeling file says about its family, as a dictionary of strings.

A ROLE is decoder, layer, attention, rotary or head.

    ROLE            its class's name
    ROLE()          the parameters of its forward, joined by commas
    ROLE:needs      those of its constructor that have no default
    ROLE.x          an attribute that its constructor sets: `config.y`, a literal, `DROPOUT`, or else empty
    ROLE>x          a global that its forward uses, and ROLE>.x an attribute: a `Use` for each of `BACKENDS`
    layers, path    the attribute that holds the layers, and those that lead from a layer to its attention
    passed          the arguments that attention is given, and `hidden_by_keyword` if the first is named too
    results         how many values attention always returns, and `present` the place of the cache among them
    class:BACKEND   attention's subclass for a backend, and `registry` the dictionary that lists these

Any other key is a flag, whose value is empty. `_flags` explains each.
"""

import ast
from collections.abc import Iterator

from kvcompat.history import CACHE_KEYWORDS
from kvcompat.history.families import Facts
from kvcompat.history.outline import classes
from kvcompat.history.outline.classes import Classes, Source, names_under, own_attribute, parameters
from kvcompat.history.outline.uses import BACKENDS, Use, uses

ROLES = "decoder", "layer", "attention", "rotary", "head"
DROPOUT = "Dropout"
_SUBCLASSES = {"sdpa": "Sdpa", "flash_attention_2": "Flash"}
_USUAL_CACHES = {"Cache", "DynamicCache", "EncoderDecoderCache", "StaticCache", "SlidingWindowCache"}
_USUAL_CACHE_MEMBERS = {
    *("update", "get_seq_length", "get_usable_length", "get_mask_sizes", "to_legacy_cache", "size", "shape"),
    *("is_updated", "self_attention_cache", "cross_attention_cache"),
}
_UNUSUAL_MASKS = {
    *("or_mask_function", "and_mask_function", "block_sequence_ids", "allow_is_causal_skip"),
    "create_chunked_causal_mask",
}


def read(text: str | bytes) -> Facts:
    """Empty if the file has no decoder."""
    source = Source(text)
    found = classes.find(source)
    if found is None:
        return {}
    subclasses = _subclasses(source, found.attention)
    facts = {"layers": found.layers_attribute, "path": ".".join(found.attention_path)}
    facts |= {f"class:{backend}": name for backend, name in subclasses.items()}
    for name, listed in source.registries.items():
        facts |= {"registry": name} if found.attention in names_under(listed) else {}
    for role in ROLES:
        if cls := getattr(found, role):
            facts |= _of_class(source, role, cls, subclasses if role == "attention" else {})
    return facts | _of_call(source, found) | dict.fromkeys(_flags(source, found), "")


def _subclasses(source: Source, attention: str) -> dict[str, str]:
    children = [name for name in source.classes if attention in source.ancestry(name)[1:]]
    return {backend: name for backend, word in _SUBCLASSES.items() for name in children if word in name}


def _of_class(source: Source, role: str, cls: str, subclasses: dict[str, str]) -> Facts:
    facts = {role: cls, f"{role}()": ",".join(parameters(source.method(cls)))}
    if role in ("layer", "attention") and (constructor := source.method(cls, "__init__")):
        needed = parameters(constructor)[: len(parameters(constructor)) - len(constructor.args.defaults)]
        facts[f"{role}:needs"] = ",".join(needed)
    for owner in (cls, *subclasses.values()):
        for name, value in source.assignments(owner):
            spelled = _spelled(value)
            facts[f"{role}.{name}"] = spelled if facts.get(f"{role}.{name}", spelled) == spelled else ""
    by_backend = [uses(source, subclasses.get(backend, cls), backend) for backend in BACKENDS]
    for name in set().union(*by_backend):
        facts[f"{role}>{name}"] = "".join(found.get(name, Use.NEVER).value for found in by_backend)
    return facts


def _spelled(value: ast.expr) -> str:
    if isinstance(value, ast.Attribute) and ast.unparse(value.value) in ("config", "self.config"):
        return f"config.{value.attr}"
    if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("nn.Dropout"):
        return DROPOUT
    return repr(value.value) if isinstance(value, ast.Constant) and not isinstance(value.value, str) else ""


def _returned(function: ast.FunctionDef | None) -> list[ast.expr]:
    """The items of the tuple that it returns last, as first built. Empty if that is no tuple."""
    nodes = sorted((it for it in ast.walk(function) if isinstance(it, ast.stmt)), key=_line) if function else []
    built: dict[str, ast.expr] = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple | ast.BinOp):
            value = node.value if isinstance(node.value, ast.Tuple) else node.value.left
            if isinstance(value, ast.Tuple):
                built.setdefault(ast.unparse(node.targets[0]), value)

    def items(value: ast.expr | None) -> list[ast.expr]:
        value = value.left if isinstance(value, ast.BinOp) else value and built.get(ast.unparse(value), value)
        if not isinstance(value, ast.Tuple):
            return []
        return [*(items(value.elts[0]) or value.elts[:1]), *value.elts[1:]] if value.elts else []

    returns = [node.value for node in nodes if isinstance(node, ast.Return)]
    return items(returns[-1]) if returns else []


def _line(node: ast.stmt) -> int:
    return node.lineno


def _of_call(source: Source, found: Classes) -> Facts:
    forward, call = source.method(found.attention), source.call_of(found.holder, found.attention_path[-1])
    assert call is not None
    passed = *parameters(forward)[: len(call.args)], *(it.arg for it in call.keywords if it.arg)
    facts = {"passed": ",".join(sorted(passed))} | ({} if call.args else {"hidden_by_keyword": ""})
    results = _returned(forward)
    for place, result in enumerate(results):
        facts |= {"present": str(place)} if names_under(result) & {"present", *CACHE_KEYWORDS} else {}
    return facts | {"results": str(len(results))}


def _members_of_cache(function: ast.FunctionDef | None) -> set[str]:
    nodes = (it for it in ast.walk(function or ast.Pass()) if isinstance(it, ast.Attribute))
    return {it.attr for it in nodes if isinstance(it.value, ast.Name) and it.value.id in CACHE_KEYWORDS}


def _flags(source: Source, found: Classes) -> Iterator[str]:
    decoder, layer = source.method(found.decoder), source.method(found.layer)
    in_decoder = names_under(decoder)
    attention_methods = (it for it in source.classes[found.attention].body if isinstance(it, ast.FunctionDef))
    if any("update" in names_under(it) for it in attention_methods):
        yield "takes_cache"  # attention gets a Cache, not its own pair
        if "to_legacy_cache" not in in_decoder:
            yield "returns_cache"  # the decoder returns one when it was given none
    if not _returned(layer):
        yield "bare_layer"  # the layer returns a tensor
    slices = (it for it in ast.walk(decoder or ast.Pass()) if isinstance(it, ast.Subscript))
    if any(own_attribute(it.value) == found.layers_attribute and isinstance(it.slice, ast.Slice) for it in slices):
        yield "slices_layers"  # it runs only as many as its config says
    if "sliding_window" in " ".join(in_decoder | names_under(source.method(found.decoder, "_update_causal_mask"))):
        yield "slides"  # its mask may have a window
    if "_prepare_4d_causal_attention_mask" in in_decoder:
        yield "inverts_4d_mask"  # it takes one of ones and zeros
    if found.head and _casts_logits(source.method(found.head)):
        yield "float_logits"
    members = (it for base in source.ancestry(found.decoder) for it in source.classes[base].body)
    if any(ast.unparse(it) == "_supports_sdpa = True" for it in members if isinstance(it, ast.Assign)):
        yield "sdpa"
    constructor = source.method(found.decoder, "__init__")
    takers = {*source.classes_under(constructor), *(it for _, it in source.parts(found.layer))}
    usual = {found.decoder, found.layer, found.holder, found.attention, *_subclasses(source, found.attention).values()}
    if (
        any(map(source.takes_cache, takers - usual))
        or any(name.endswith("Cache") for name in in_decoder - _USUAL_CACHES)
        or set().union(*map(_members_of_cache, (decoder, layer))) - _USUAL_CACHE_MEMBERS
        or in_decoder & _UNUSUAL_MASKS
    ):
        yield "unusual"  # more than attention uses its cache, or its mask is more than causal


def _casts_logits(forward: ast.FunctionDef | None) -> bool:
    values = (ast.unparse(it) for it in (forward.body if forward else ()) if isinstance(it, ast.Assign | ast.If))
    last_lines = (value.splitlines()[-1].strip() for value in values)
    return any(line.startswith("logits = ") and line.endswith(".float()") for line in last_lines)
