"""One file, with the release whose meanings its code is given."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import libcst as cst

from kvcompat import history
from kvcompat.history import migration
from kvcompat.history.releases import Release, before
from kvcompat_migrate.analysis.caches import Caches
from kvcompat_migrate.analysis.dates import Dated
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.analysis.roles import ATTENTION_NAMES, Roles, cache_parameter
from kvcompat_migrate.tree import Tree, called, dotted, index_of, keywords, last_name, parameters, string


class Module(Tree):
    def __init__(self, root: cst.Module, code: str, path: Path, project: Project, dated: Dated) -> None:
        super().__init__(root, code)
        self.path, self.project, self.dated = path, project, dated
        self.roles = Roles(self)
        self.caches = Caches(self, self.roles)

    @cached_property
    def release(self) -> Release:
        """The last release of its date that its conventions fit. Where it knows a later one, they are a fallback."""
        date = self.dated.date
        ends = [before(it) for it in self._changes_missed() if it > self.dated.knows]
        return min(max(date.first, min([date.last, *ends])), before(history.PLAIN_KEYWORD))

    def has(self, pattern: str) -> bool:
        """Whether this file or any other of its project matches."""
        return bool(re.search(pattern, self.code)) or self.project.has(pattern)

    def is_before(self, change: Release) -> bool:
        return self.release < change

    def may_be_before(self, change: Release) -> bool:
        """For rewrites that do no harm to later code."""
        return self.is_before(change) or max(self.dated.date.first, self.dated.knows) < change

    @cached_property
    def gives_cache(self) -> bool:
        return any("past_key_values" in keywords(it) for it in self.all(cst.Call))

    @property
    def doubts(self) -> list[cst.Call]:
        """The calls whose meaning its date leaves open."""
        is_open = self.may_be_before(migration.NO_PAIRS) and not self.is_before(migration.NO_PAIRS)
        return self.caches.doubts if is_open else []

    def _changes_missed(self) -> Iterator[Release]:
        """The changes that this code would not have survived."""
        roles, caches = self.roles, self.caches
        for block in roles.blocks:
            yield from self._missed_by(block)
        for function in (*roles.blocks, *roles.model_forwards, *roles.preparations):
            if "cache_position" in parameters(function):
                yield history.NO_CACHE_POSITION
        for function in roles.preparations:
            if any(self.scopes[it] is function for it in caches.read_as_pairs) and "cache_position" not in self.code:
                yield history.STARTS_WITH_A_CACHE
        if caches.shows_pairs:
            yield history.CACHE_TRIPLES if caches.shows_objects else migration.NO_PAIRS
        for call in caches.layer_calls:
            results = [call, *(it for to in self.assigned_to(call) for it in self.uses(self.scopes[to], dotted(to)))]
            if last_name(call.func) not in ATTENTION_NAMES and any(index_of(self.parents[it]) for it in results):
                yield migration.BARE_LAYERS
            if any(len(getattr(it, "elements", ())) == 3 for it in self.assigned_to(call)):
                yield migration.NO_PAIRS
        for call in self.all(cst.Call):
            name = self.stock_name(call.func)
            if "seq_len" in keywords(call) and re.search("rotary|rope", called(call)):
                yield migration.LAYER_PAST_IS_CACHE
            if name.endswith("RotaryEmbedding") and not self.is_built_from_config(call):
                yield migration.NO_PAIRS
            if name.endswith("Attention") and len(call.args) == 1 and not call.args[0].star:
                yield migration.NO_PAIRS
        if any(
            last_name(it.value) in ATTENTION_NAMES for it in self.attributes("rotary_emb") if not self.is_stored(it)
        ):
            yield migration.NO_PAIRS
        if self.attributes("get_max_length") and any(
            it.value in caches.nodes for it in self.attributes("get_max_length")
        ):
            yield history.GENERATE_RETURNS_CACHE
        keys = {string(index_of(it)) for it in self.all(cst.Subscript)}
        yield from (it for key, it in _KEYS.items() if key in keys)
        if roles.patches and re.search(r"\bcos\w*(?:\.squeeze\(1|\[0, 0\b|\[:, :,|\.shape\[3\])", self.code):
            yield history.FLAT_TABLES
        for reader in filter(None, map(self.call_of, self.attributes("_extract_past_from_model_output"))):
            if not any(isinstance(it, cst.Tuple) for it in self.assigned_to(reader)):  # it later gave a name too
                yield history.STARTS_WITH_A_CACHE

    def _missed_by(self, block: cst.FunctionDef) -> Iterator[Release]:
        keyword, names = cache_parameter(block), parameters(block)
        if keyword == "past_key_value":
            yield history.PLURAL_KEYWORD
        if "head_mask" in names:
            yield history.NO_HEAD_MASK if "cache_position" in names else migration.LAYER_PAST_IS_CACHE
        if self.roles.takes_pair(block):
            is_llama = keyword == "past_key_value" and "position_ids" in names
            yield history.CACHE_CLASSES if is_llama else migration.LAYER_PAST_IS_CACHE
        returned = (it.value for it in self.all(cst.Return) if self.scopes[it] is block)
        if keyword == "past_key_value" and any(len(getattr(it, "elements", ())) == 3 for it in returned):
            yield migration.NO_PAIRS if "cache_position" in names else history.STARTS_WITH_A_CACHE

    def is_built_from_config(self, call: cst.Call) -> bool:
        """Whether a rotary class gets the arguments that it has had since attention lost its own."""
        first = last_name(call.args[0].value).lower() if call.args else ""
        return "config" in keywords(call) or "config" in first or "cfg" in first


_KEYS = {"past_key_value": history.PLURAL_KEYWORD, "cache_position": history.NO_CACHE_POSITION}
