"""Which expressions hold a model's cache, and what the code does with them.

This only dates a file and finds doubts. No rewrite depends on its being complete.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import libcst as cst

from kvcompat_migrate.analysis.roles import ATTENTION_NAMES, CACHE_MEMBERS, Roles
from kvcompat_migrate.tree import Tree, called, dotted, index_of, keywords, last_name, parameters, positional, string

KEYWORD = "past_key_values"
_LOOPS = (cst.For, cst.While, cst.ListComp, cst.GeneratorExp, cst.DictComp)


def callee_of(call: cst.Call) -> Any:
    return call.func.args[0].value if called(call.func) == "old_call" else call.func  # type: ignore[attr-defined]


class Caches:
    def __init__(self, tree: Tree, roles: Roles) -> None:
        self.tree, self.roles = tree, roles
        self.functions = {it.name.value: it for it in tree.all(cst.FunctionDef) if not tree.owner(it)}
        #: The variables that hold one, as (function, name), and whether a model's output was put there.
        self.holders: dict[tuple[Any, str], bool] = {}
        self.nodes: dict[Any, None] = {}
        pending = list(self._seeds())
        while pending:
            node, is_output = pending.pop()
            if node not in self.nodes or is_output:
                self.nodes[node] = None
                for holder in self._receivers(node):
                    if holder not in self.holders or (is_output and not self.holders[holder]):
                        self.holders[holder] = is_output
                        pending += [(it, is_output) for it in tree.uses(*holder)]

    @cached_property
    def reads(self) -> list[cst.Attribute]:
        """`output.past_key_values`, where the attribute is not the code's own."""
        return [it for it in self.tree.attributes(KEYWORD) if dotted(it.value) not in ("self", "cls", "args")]

    def _seeds(self) -> Iterator[tuple[Any, bool]]:
        tree = self.tree
        yield from ((it, True) for it in self.reads)
        yield from ((it, True) for it in tree.all(cst.Subscript) if string(index_of(it)) == KEYWORD)
        for function in tree.all(cst.FunctionDef):
            if KEYWORD in parameters(function):
                yield from ((it, False) for it in tree.uses(function, KEYWORD))
        passed = [it for call in tree.all(cst.Call) if (it := keywords(call).get(KEYWORD))]
        holders = dict.fromkeys((tree.scopes[it], dotted(it)) for it in passed)
        yield from ((it, False) for it in (*passed, *(use for holder in holders for use in tree.uses(*holder))))
        for call in tree.all(cst.Call):
            given = keywords(call)
            if tree.stock_name(call.func) == "DynamicCache" or called(call) == "from_legacy_cache":
                yield call, False
            for target in tree.assigned_to(call) if dotted(given.get("return_dict")) == "False" else ():
                if isinstance(target, cst.Tuple) and len(target.elements) == 2:
                    yield target.elements[1].value, True

    def _receivers(self, node: Any) -> Iterator[tuple[Any, str]]:
        tree = self.tree
        for target in (node,) if tree.is_stored(node) else tree.assigned_to(node):
            if dotted(target):
                yield tree.scopes[target], dotted(target)
        call = tree.parents[tree.parents[node]]
        if isinstance(call, cst.Call) and (function := self.functions.get(dotted(call.func))):
            yield from (
                (function, name) for it, name in zip(positional(call), parameters(function), strict=False) if it is node
            )

    def loop_over(self, node: Any) -> Any:
        """The variable that takes each layer, if this is iterated."""
        parent = self.tree.parents[node]
        if isinstance(parent, cst.For | cst.CompFor) and parent.iter is node:
            return parent.target
        call = self.tree.parents[parent]
        if called(call) in ("enumerate", "zip") and isinstance(outer := self.loop_over(call), cst.Tuple):
            place = 1 if called(call) == "enumerate" else call.args.index(parent)
            return outer.elements[place].value if place < len(outer.elements) else None
        return None

    def _is_read_as_pairs(self, node: Any) -> bool:
        tree, parent, layer = self.tree, self.tree.parents[node], self.loop_over(node)
        if isinstance(layer, cst.Name):
            uses = tree.uses(tree.scopes[layer], layer.value)
            return any(self.loop_over(it) or any(map(_is_couple, tree.assigned_to(it))) for it in uses)
        is_indexed = isinstance(parent, cst.Subscript) and parent.value is node and string(index_of(parent)) is None
        is_copied = called(tree.parents[parent]) in ("list", "tuple") or getattr(parent, "star", "") == "*"
        return is_indexed or is_copied or _is_couple(layer)

    @cached_property
    def read_as_pairs(self) -> list[Any]:
        """The uses that fail on a present `Cache`."""
        return [it for it in self.nodes if self._is_read_as_pairs(it)]

    @cached_property
    def shows_pairs(self) -> bool:
        """Whether the code reads a cache as tuples, builds one from them, or loads one as plain tensors."""
        tree = self.tree
        values = (it.value for it in tree.all(cst.Assign) if it.targets[0].target in self.nodes)
        is_built = any(isinstance(it, cst.ListComp) or called(it) == "tuple" for it in (*values, *self.nodes))
        saves = (it for it in tree.all(cst.Call) if dotted(it.func) == "torch.save" and it.args)
        is_saved = any(it.args[0].value in self.nodes for it in saves) and "weights_only" not in tree.code
        return bool(self.read_as_pairs) or is_built or (is_saved and "safe_globals" not in tree.code)

    @cached_property
    def _with_methods(self) -> set[tuple[Any, str]]:
        found = (it.value for it in self.tree.attributes(*CACHE_MEMBERS) if it.value in self.nodes)
        return {(self.tree.scopes[it], dotted(it)) for it in found}

    @cached_property
    def shows_objects(self) -> bool:
        """Whether a cache that a model has made is treated as a `Cache`."""
        is_called = any(self.holders.get(it) for it in self._with_methods)
        return is_called or any(self._is_output(given) and self._continues(call) for call, given in self._reuses)

    def _is_output(self, given: Any) -> bool:
        return not isinstance(given, cst.Name) or bool(self.holders.get((self.tree.scopes[given], given.value)))

    def given_to(self, call: cst.Call) -> Any:
        given = keywords(call).get(KEYWORD)
        if given is None and dotted(call.func) in self.models:
            return next((it for it in positional(call) if it in self.nodes), None)
        return given

    @cached_property
    def models(self) -> set[str]:
        """What is called as a model: with a cache, or for one."""
        tree, found = self.tree, set()
        outputs = {(tree.scopes[it], dotted(it.value)) for it in self.reads}
        for call in tree.all(cst.Call):
            is_read = tree.parents[call] in self.nodes and isinstance(tree.parents[call], cst.Attribute | cst.Subscript)
            is_kept = any((tree.scopes[it], dotted(it)) in outputs for it in tree.assigned_to(call))
            if (
                is_read or is_kept or {KEYWORD, "use_cache", "return_dict"} & keywords(call).keys()
            ) and self.may_be_model(call):
                found.add(dotted(call.func))
        return found - {""}

    @cached_property
    def dictionaries(self) -> set[str]:
        """The names of those that may hold a cache, or its slots."""
        tree, keys = self.tree, (KEYWORD, "past_key_value", "cache_position")
        made = [
            it for it in tree.all(cst.Dict) if any(string(getattr(item, "key", None)) in keys for item in it.elements)
        ]
        calls = (it for it in tree.all(cst.Call) if called(it) == "dict" and KEYWORD in keywords(it))
        prepared = (it for it in tree.all(cst.Call) if last_name(callee_of(it)) == "prepare_inputs_for_generation")
        targets = [target for it in (*made, *calls, *prepared) for target in tree.assigned_to(it)]
        targets += [it.value for it in tree.all(cst.Subscript) if string(index_of(it)) in keys and tree.is_stored(it)]
        updates = (
            it
            for it in tree.attributes("update")
            if (call := tree.call_of(it)) and (KEYWORD in keywords(call) or any(arg.value in made for arg in call.args))
        )
        return {*map(dotted, targets), *(dotted(it.value) for it in updates)} - {""}

    @cached_property
    def built_here(self) -> set[tuple[Any, str]]:
        """The variables that are only ever given a new `DynamicCache()`."""
        tree = self.tree
        made = (it for it in tree.all(cst.Call) if called(it) in ("DynamicCache", "ListCache") and not it.args)
        targets = {target for it in made for target in tree.assigned_to(it)}
        holders = {(tree.scopes[it], dotted(it)) for it in targets}
        return {holder for holder in holders if targets.issuperset(filter(tree.is_stored, tree.uses(*holder)))}

    @cached_property
    def _own_callables(self) -> set[str]:
        tree, roles = self.tree, self.roles
        methods = {f"self.{name}" for it in roles.classes.values() for name in roles.methods(it)}
        plain = {
            name for name, it in roles.classes.items() if all(last_name(base.value) == "Module" for base in it.bases)
        }
        made = (it for it in tree.all(cst.Call) if dotted(it.func) in plain or called(it) == "namedtuple")
        objects = {dotted(target) for it in made for target in tree.assigned_to(it) if isinstance(target, cst.Name)}
        return {*self.functions, *roles.classes, *objects, *methods - {"self.forward", "self.generate"}}

    def may_be_model(self, call: cst.Call) -> bool:
        name, origin = dotted(call.func), self.tree.origin(call.func)
        if name in self._own_callables or name in ("dict", "print", "partial"):
            return False
        is_other = called(call) in ("from_pretrained", "from_legacy_cache", "update", "__init__", "apply_chat_template")
        return not is_other and (not origin or called(call) in ("forward", "generate"))

    @cached_property
    def _reuses(self) -> list[tuple[cst.Call, Any]]:
        """The calls that are given a cache which another call was given too, and which was not replaced since."""
        tree, found, stores = self.tree, [], defaultdict(list)
        for node in (it for uses in tree.variables.values() for it in uses if tree.is_stored(it)):
            stores[tree.scopes[node], node.value].append(node)
        loops = {holder: {loop for it in nodes for loop in tree.ancestors(it)} for holder, nodes in stores.items()}
        calls = [(call, it) for call in tree.all(cst.Call) if (it := self.given_to(call)) and self.may_be_model(call)]
        seen: Counter[Any] = Counter()
        for call, given in calls:
            name = dotted(given.value if isinstance(given, cst.Subscript | cst.Attribute) else given)
            holder, loop = (tree.scopes[call], name), tree.around(call, (*_LOOPS, cst.FunctionDef))
            if "." in name or name in ("", "None", "self"):
                continue
            is_looped = isinstance(loop, _LOOPS) and loop not in loops.get(holder, ())
            place = holder, tree.parents[tree.statement(call)]
            seen[place] += 1
            if is_looped or (seen[place] > 1 and len(stores[holder]) <= (name not in _parameters(holder[0]))):
                found.append((call, given))
        return found

    def _continues(self, call: cst.Call) -> bool:
        """Whether a loop feeds one sequence piece by piece, which needs a cache that grows in place."""
        tree, loop = self.tree, self.tree.around(call, _LOOPS)
        if loop is None:
            return False
        source = getattr(getattr(loop, "for_in", loop), "iter", None)
        fed = next(iter(positional(call)), None) or keywords(call).get("input_ids")
        is_sliced = called(source) == "range" and isinstance(fed, cst.Subscript) and len(fed.slice) > 1
        stores = (it for it in tree.uses(tree.scopes[call], dotted(fed)) if tree.is_stored(it))
        stores = (it for it in stores if not tree.around(it, cst.CompFor))
        results = [it for to in tree.assigned_to(call) for it in tree.uses(tree.scopes[call], dotted(to))]
        readers = set(map(tree.statement, results))
        lines = (tree.statement(it) for it in stores if loop in tree.ancestors(it))
        is_fed_back = any(it is not loop and (it in readers or tree.is_after(it, call)) for it in lines)
        return called(source) in ("split", "chunk", "tensor_split") or is_sliced or is_fed_back

    @cached_property
    def doubts(self) -> list[cst.Call]:
        """The reuses that mean one thing with tuples and another with a `Cache`, with nothing to tell which."""
        knows_objects = bool(self._with_methods) or any(it.endswith("Cache") for it in self.tree.imports.values())

        growing = {(self.tree.scopes[call], dotted(given)) for call, given in self._reuses if self._continues(call)}

        def is_doubtful(call: cst.Call, given: Any) -> bool:
            holder = self.tree.scopes[call], dotted(given)
            return (
                holder not in self._with_methods
                and holder not in growing
                and (self._is_output(given) or not knows_objects)
            )

        return [call for call, given in self._reuses if is_doubtful(call, given)]

    @cached_property
    def layer_calls(self) -> list[cst.Call]:
        tree = self.tree
        stacks = [it for it in tree.attributes("layers", "h") if dotted(it.value)]
        stacks += [
            use for it in stacks for to in tree.assigned_to(it) for use in tree.uses(tree.scopes[to], dotted(to))
        ]
        parts = [parent for it in stacks if isinstance(parent := tree.parents[it], cst.Subscript)]
        items = [
            *(self.loop_over(it) for it in (*stacks, *parts)),
            *(to for it in parts for to in tree.assigned_to(it)),
        ]
        layers = {*parts, *(use for it in items if it for use in tree.uses(tree.scopes[it], dotted(it)))}
        telling = {"attention_mask", "position_ids", "position_embeddings", KEYWORD}

        def is_layer_call(call: cst.Call) -> bool:
            names = keywords(call).keys()
            is_block = call.func in layers or last_name(call.func) in ATTENTION_NAMES
            is_told = bool(names & telling) or (call.func in layers and any(it.star == "**" for it in call.args))
            return bool(names & {"past_key_value", "layer_past"}) or (is_block and is_told)

        return [it for it in tree.all(cst.Call) if is_layer_call(it) and self.may_be_model(it)]


def _is_couple(target: Any) -> bool:
    return isinstance(target, cst.Tuple | cst.List) and len(target.elements) == 2


def _parameters(scope: Any) -> list[str]:
    return parameters(scope) if scope else []
