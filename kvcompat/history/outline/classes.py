"""Find the decoder, layer, attention, rotary and head classes of a modeling file, by what builds what."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from kvcompat.history import CACHE_KEYWORDS

_ATTENDS = re.compile("Attention|Attn|MLA")
_OTHER_KINDS = re.compile("Cross|Merged|Lightning|Linear|Delta")
_HEAD = re.compile("(ForCausalLM|LMHeadModel)$")


def names_under(node: ast.AST | None) -> set[str]:
    """Of variables, attributes and keywords."""
    found = ast.walk(node) if node else ()
    return {name for it in found if (name := vars(it).get("id") or vars(it).get("attr") or vars(it).get("arg"))}


def own_attribute(node: ast.AST) -> str | None:
    """The `x` of `self.x`."""
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None  # type: ignore[attr-defined]


def parameters(function: ast.FunctionDef | None) -> list[str]:
    return [it.arg for it in function.args.args[1:]] if function else []


class Source:
    def __init__(self, text: str | bytes) -> None:
        body = ast.parse(text).body
        self.classes = {it.name: it for it in body if isinstance(it, ast.ClassDef)}
        self.functions = {it.name: it for it in body if isinstance(it, ast.FunctionDef)}
        assignments = (it for it in body if isinstance(it, ast.Assign) and isinstance(it.value, ast.Dict))
        #: The dictionaries of classes from which a constructor picks one.
        self.registries: dict[str, ast.Dict] = {ast.unparse(it.targets[0]): it.value for it in assignments}  # type: ignore[misc]
        self._assignments: dict[str, list[tuple[str, ast.expr]]] = {}

    def ancestry(self, cls: str) -> list[str]:
        bases = (ast.unparse(base) for base in self.classes[cls].bases)
        return [cls, *(it for base in bases if base in self.classes and base != cls for it in self.ancestry(base))]

    def methods(self, cls: str, name: str) -> list[ast.FunctionDef]:
        """Its own first, then those that it inherits within the file."""
        members = (it for base in self.ancestry(cls) for it in self.classes[base].body)
        return [it for it in members if isinstance(it, ast.FunctionDef) and it.name == name]

    def method(self, cls: str, name: str = "forward") -> ast.FunctionDef | None:
        return next(iter(self.methods(cls, name)), None)

    def call_of(self, cls: str, attribute: str) -> ast.Call | None:
        """Where its forward calls that submodule."""
        calls = (it for it in ast.walk(self.method(cls) or ast.Pass()) if isinstance(it, ast.Call))
        return next((it for it in calls if own_attribute(it.func) == attribute), None)

    def takes_cache(self, cls: str) -> bool:
        return any(name in CACHE_KEYWORDS or name == "cache_params" for name in parameters(self.method(cls)))

    def assignments(self, cls: str) -> list[tuple[str, ast.expr]]:
        """Each attribute that building an instance sets, with its value."""
        if cls not in self._assignments:
            found = self._assignments[cls] = []
            for node in (node for function in self._constructors(cls) for node in ast.walk(function)):
                if isinstance(node, ast.Assign):
                    found += [(name, node.value) for name in map(own_attribute, node.targets) if name]
                elif isinstance(node, ast.Call) and own_attribute(node.func) == "register_buffer":
                    found += [(it.value, node) for it in node.args[:1] if isinstance(it, ast.Constant)]  # type: ignore[misc]
        return self._assignments[cls]

    def _constructors(self, cls: str) -> list[ast.FunctionDef]:
        found = self.methods(cls, "__init__")
        for function in found:
            called = (own_attribute(it.func) for it in ast.walk(function) if isinstance(it, ast.Call))
            found += [it for name in called if name and (it := self.method(cls, name)) and it not in found]
        return found

    def classes_under(self, node: ast.AST | None) -> list[str]:
        """In the order of the file."""
        names = names_under(node)
        names = names.union(*(names_under(self.registries[name]) for name in names & self.registries.keys()))
        return [name for name in self.classes if name in names]

    def parts(self, cls: str) -> Iterator[tuple[str, str]]:
        """Each attribute that holds an instance of one of the file's classes, with that class."""
        nodes = (node for function in self.methods(cls, "__init__") for node in ast.walk(function))
        variables = {ast.unparse(it.targets[0]): it.value for it in nodes if isinstance(it, ast.Assign)}
        for name, value in self.assignments(cls):
            values = value, *(variables[it] for it in names_under(value) & variables.keys())
            yield from ((name, part) for it in values for part in self.classes_under(it) if part != cls)


class Classes(NamedTuple):
    decoder: str
    layer: str
    attention: str
    rotary: str | None
    head: str | None
    #: The decoder's attribute that holds the layers, and the attributes that lead from a layer to its attention.
    layers_attribute: str
    attention_path: tuple[str, ...]
    #: The class that calls the attention. It is the layer, unless the path is longer.
    holder: str


class _Search:
    def __init__(self, source: Source) -> None:
        self.source = source

    def attention_in(self, cls: str) -> tuple[tuple[str, ...], str, str] | None:
        """The path to the innermost self-attention, the class that holds it, and its own class."""
        source = self.source
        for name, part in source.parts(cls):
            if source.takes_cache(part) and _ATTENDS.search(part) and not _OTHER_KINDS.search(part):
                if inner := self.attention_in(part):
                    return (name, *inner[0]), *inner[1:]
                is_usual = parameters(source.method(part))[0] == "hidden_states" and source.call_of(cls, name)
                return ((name,), cls, part) if is_usual else None
        return None

    def always_attends_twice(self, layer: str) -> bool:
        """As the decoder of an encoder-decoder does."""
        body = (it for function in self.source.methods(layer, "__init__") for it in function.body)
        names = (own_attribute(it.targets[0]) or "" for it in body if isinstance(it, ast.Assign))
        return any(re.match("encoder_(decoder_)?att|cross_?att", name) for name in names)

    def as_decoder(self, decoder: str) -> Classes | None:
        source = self.source
        forward = source.method(decoder)
        if not (
            forward and source.takes_cache(decoder) and {"attention_mask", "inputs_embeds"} <= {*parameters(forward)}
        ):
            return None
        lists = {name for name, value in source.assignments(decoder) if "ModuleList" in names_under(value)}
        loops = (it.iter for it in ast.walk(forward) if isinstance(it, ast.For))
        held = next((name for loop in loops for name in sorted(lists & names_under(loop))), None)
        for layer in source.classes_under(source.method(decoder, "__init__")) if held else ():
            if source.takes_cache(layer) and (found := self.attention_in(layer)):
                path, holder, attention = found
                parts = (*source.parts(decoder), *source.parts(attention))
                built = *(part for _, part in parts), *source.classes_under(source.classes[attention])
                rotary = next((part for part in built if "Rotary" in part), None)
                head = next((it for it in self.heads if self.builds(it, decoder)), None)
                classes = Classes(decoder, layer, attention, rotary, head, held or "", path, holder)
                return None if self.always_attends_twice(layer) else classes
        return None

    @cached_property
    def heads(self) -> list[str]:
        return [name for name in self.source.classes if _HEAD.search(name) and self.source.method(name)]

    def builds(self, outer: str, inner: str, depth: int = 2) -> bool:
        parts = {part for _, part in self.source.parts(outer)} if depth else set()
        return inner in parts or any(self.builds(part, inner, depth - 1) for part in parts)


def find(source: Source) -> Classes | None:
    """Of several decoders, the one for text."""
    found = filter(None, map(_Search(source).as_decoder, source.classes))
    return max(
        found, key=lambda it: ("Depth" not in it.decoder, "Text" in it.decoder, it.head is not None), default=None
    )
