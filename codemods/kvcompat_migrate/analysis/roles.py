"""Which functions transformers calls, and which classes it builds."""

import re
from functools import cached_property
from typing import Any

import libcst as cst

from kvcompat.history import CACHE_KEYWORDS
from kvcompat_migrate.tree import Tree, dotted, last_name, parameters

ATTENTION_NAMES = ("self_attn", "self_attention", "attention", "attn")
CACHE_MEMBERS = (
    *("update", "get_seq_length", "get_usable_length", "key_cache", "value_cache", "seen_tokens", "_seen_tokens"),
    *("crop", "layers", "to_legacy_cache", "get_max_length", "get_max_cache_shape", "batch_repeat_interleave"),
)
STOCK_MODEL = re.compile(r"(?!Auto|Generic)\w*(?:Model|For[A-Z]\w+)")
STOCK_BLOCK = re.compile(r"\w+(?:Attention2?|DecoderLayer|NeoXLayer|Block)")


def cache_parameter(function: cst.FunctionDef) -> str | None:
    """Its old name for the cache. None if it has the present one."""
    names = parameters(function)
    return None if "cache" in names else next((name for name in CACHE_KEYWORDS if name in names), None)


class Roles:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.classes = {it.name.value: it for it in tree.all(cst.ClassDef)}

    def lineage(self, cls: cst.ClassDef | None) -> list[cst.ClassDef]:
        """A class and its bases in this file."""
        found = [cls] if cls else []
        for known in found:
            bases = (self.classes.get(dotted(base.value)) for base in known.bases if not self.tree.origin(base.value))
            found += [it for it in bases if it and it not in found]
        return found

    def stock_bases(self, cls: cst.ClassDef | None) -> list[str]:
        names = (self.tree.stock_name(base.value) for it in self.lineage(cls) for base in it.bases)
        return [name for name in names if name]

    def methods(self, cls: cst.ClassDef) -> dict[str, cst.FunctionDef]:
        return {it.name.value: it for it in cls.body.body if isinstance(it, cst.FunctionDef)}

    @cached_property
    def is_whole_model(self) -> bool:
        """Whether its own decoder calls its own layers, which can then keep their convention."""
        has_model = any("PreTrainedModel" in self.stock_bases(it) for it in self.classes.values())
        stock = (
            path.rpartition(".")[2] for path in self.tree.imports.values() if path.startswith("transformers.models.")
        )
        return has_model and not any(map(STOCK_BLOCK.fullmatch, stock))

    def _is_forward(self, function: cst.FunctionDef) -> bool:
        return function.name.value == "forward" or not self.tree.owner(function)

    @cached_property
    def blocks(self) -> list[cst.FunctionDef]:
        """The forwards of attention and of layers."""

        def is_block(function: cst.FunctionDef) -> bool:
            names, keyword = parameters(function), cache_parameter(function)
            is_positional = keyword != "past_key_values" and names[:1] == ["self"] and "attention_mask" in names
            return bool(keyword) and "input_ids" not in names and ("hidden_states" in names[:2] or is_positional)

        return [it for it in self.tree.all(cst.FunctionDef) if self._is_forward(it) and is_block(it)]

    @cached_property
    def patches(self) -> list[cst.FunctionDef]:
        """The blocks that transformers' own decoder may call."""
        return [it for it in self.blocks if not (self.is_whole_model and self.tree.owner(it))]

    def is_layer(self, function: cst.FunctionDef) -> bool:
        uses = (it for name in ATTENTION_NAMES for it in self.tree.uses(function, f"{parameters(function)[0]}.{name}"))
        return any(map(self.tree.call_of, uses))

    @cached_property
    def model_forwards(self) -> list[cst.FunctionDef]:
        def is_of_model(function: cst.FunctionDef) -> bool:
            if owner := self.tree.owner(function):
                bases = (base.value for it in self.lineage(owner) for base in it.bases)
                outside = (it for it in bases if dotted(it) not in self.classes or self.tree.origin(it))
                return any(last_name(it) not in ("Module", "object", "GradientCheckpointingLayer") for it in outside)
            names = parameters(function)
            return "input_ids" in names[:2] and (names[0] == "self" or "forward" in function.name.value)

        found = (it for it in self.tree.all(cst.FunctionDef) if self._is_forward(it) and it not in self.blocks)
        found = (it for it in found if cache_parameter(it) == "past_key_values" and it not in self.preparations)
        return list(filter(is_of_model, found))

    def _named(self, part: str) -> list[cst.FunctionDef]:
        """The functions that have this name, or that are assigned to it."""
        tree = self.tree
        statements = (tree.parents[tree.parents[it]] for it in tree.attributes(part, f"_{part}") if tree.is_stored(it))
        values = (it.value for it in statements if isinstance(it, cst.Assign))
        given = {last_name(it.args[0].value if isinstance(it, cst.Call) and it.args else it) for it in values}
        found = (it for it in tree.all(cst.FunctionDef) if part in it.name.value or it.name.value in given)
        return [it for it in found if len(parameters(it)) > 1 and "cache" not in parameters(it)]

    @cached_property
    def preparations(self) -> list[cst.FunctionDef]:
        return self._named("prepare_inputs_for_generation")

    @cached_property
    def updates(self) -> list[cst.FunctionDef]:
        return [it for it in self._named("update_model_kwargs_for_generation") if len(parameters(it)) > 2]

    @cached_property
    def entries(self) -> set[cst.FunctionDef]:
        """All the functions that get a decorator, which restores the members of their module."""
        return {*self.patches, *self.model_forwards, *self.preparations, *self.updates}

    def takes_pair(self, function: cst.FunctionDef) -> bool | None:
        """Whether a block treats its cache as one (key, value). None if it only passes that on."""
        uses: list[Any] = [self.tree.parents[it] for it in self.tree.uses(function, cache_parameter(function) or "")]
        if any(isinstance(it, cst.Attribute) and it.attr.value in CACHE_MEMBERS for it in uses):
            return False
        is_unpacked = any(isinstance(it, cst.Assign) and isinstance(it.targets[0].target, cst.Tuple) for it in uses)
        return is_unpacked or any(isinstance(it, cst.Subscript) for it in uses) or None

    @cached_property
    def family(self) -> str | None:
        """The one family whose modeling file this imports from."""
        found = {it.split(".")[2] for it in self.tree.imports.values() if re.match(r"transformers\.models\.\w+\.", it)}
        return found.pop() if len(found) == 1 else None
