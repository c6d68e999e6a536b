"""Find attention forwards, and the convention that each was written for."""

import ast
from enum import Enum, auto
from functools import cached_property

from kvcompat import history
from kvcompat.history.releases import Release
from kvcompat.history.rewritten import GPT_NEOX, LLAMA, OPT, AttentionShape
from kvcompat_migrate.analysis import families, partners, relevance
from kvcompat_migrate.analysis.exits import Exit, find_exits
from kvcompat_migrate.analysis.project import Definition, Module
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

TRIGGERS = ("past_key_value", "layer_past")
PROJECTIONS = ("q_proj", "k_proj", "query_key_value", "o_proj")
_LAYER_PARTS = {"self_attn", "self_attention", "attention", "attn", "mlp", "input_layernorm"}
_PAIR_METHODS = ("append", "count", "index")


class AttentionConvention(Enum):
    TUPLE = auto()  # gets its own (key, value) and returns the next
    CACHE = auto()  # gets the whole Cache and returns it
    INTERFACE = auto()  # gets the whole Cache and returns two values


class Forward:
    def __init__(self, module: Module, scope: Scope, function: match.Function, past: str) -> None:
        self.module, self.scope, self.function, self.past = module, scope, function, past
        parent = module.parent(function)
        self.owner = parent if isinstance(parent, ast.ClassDef) else None
        self.stock_bases = Definition(module, self.owner).stock_bases() if self.owner else []

    @property
    def is_stock(self) -> bool:
        """Whether transformers builds the module, so that it has only the attributes of the installed release."""
        return self.owner is None or bool(self.stock_bases)

    @cached_property
    def this(self) -> str:
        """The expression for the attention module: usually `self`, but a closure may name it otherwise."""
        first = next(iter(self.scope.parameters))
        holders = (match.dotted(node.value) for node in self.scope.nodes(ast.Attribute) if node.attr in PROJECTIONS)
        return first if self.owner else next(holders, "" if first == self.hidden else first)

    @property
    def layer_idx(self) -> str:
        return f"{self.this}.layer_idx"

    @cached_property
    def hidden(self) -> str:
        names = [name for name in self.scope.parameters if name != "self"]
        return "hidden_states" if "hidden_states" in names else names[0]

    def attributes(self) -> list[ast.Attribute]:
        """Every `self.name` in the function or, for a method, in its class."""
        own = [node for scope in self.scope.nested() for node in scope.nodes(ast.Attribute)]
        nodes = self.module.within(self.owner, ast.Attribute) if self.owner else own
        return [node for node in nodes if match.dotted(node.value) == self.this]

    @cached_property
    def own_attributes(self) -> set[str]:
        """What the user's code puts on the module itself."""
        if not self.owner:
            return self.module.memo(_planted, lambda: _planted(self.module))
        nodes = [node for _, owner in Definition(self.module, self.owner).lineage() for node in ast.walk(owner)]
        stored = (node for node in nodes if isinstance(node, ast.Attribute) and not match.is_read(node))
        buffers = (node for node in nodes if match.calls(node, "register_buffer"))
        return {
            *(node.attr for node in stored if match.dotted(node.value) == "self"),
            *(node.name for node in nodes if isinstance(node, match.Function)),
            *(match.string(match.argument(node, 0, "name")) for node in buffers),
        }

    @cached_property
    def models(self) -> set[str]:
        """The models that this forward is for, by the nearest evidence."""
        module = self.module
        name = self.owner.name if self.owner else self.function.name
        # In a name, "opt" may as well mean optimised.
        not_meant = {"opt"} if "o_proj" in self.scope.members else set()
        return (
            {model for base in self.stock_bases for model in families.models_named(base)}
            or self._patched_models()
            or families.models_named(name) - not_meant
            or families.models_named(module.path.stem) - not_meant
            or families.models_imported(module)
            or families.models_named(module.path.parent.name) - not_meant
        )

    def _patched_models(self) -> set[str]:
        """`LlamaAttention.forward = function`."""
        targets = map(self.module.target_of, (self.scope.outer or self.scope).reads(self.function.name))
        classes = (self.module.stock_name(target.value) for target in targets if isinstance(target, ast.Attribute))
        return {model for name in classes for model in families.models_named(name)}

    @cached_property
    def family(self) -> AttentionShape | None:
        by_shape = self._family_by_shape()
        if self.models:
            return by_shape if by_shape in map(families.MODELS.get, self.models) else None
        if by_shape is OPT:
            return None  # BART and its many relatives have the same signature
        way_in = r"\.attention\b|NeoX" if by_shape is GPT_NEOX else r"\bself_attn\b|(Llama|M[ia]\w+ral|Qwen2)Attention"
        return by_shape if self.module.project.mentions(self.module, way_in) else None

    def _family_by_shape(self) -> AttentionShape | None:
        names = self.scope.parameters.keys()
        if self.past == "layer_past":
            return None if "alibi" in names or "position_ids" not in names else GPT_NEOX
        if "hidden_states" not in names:
            return None
        is_opt = "layer_head_mask" in names or "key_value_states" in names or self.models == {"opt"}
        return OPT if is_opt else LLAMA

    @cached_property
    def convention(self) -> AttentionConvention:
        uses = [self.module.parent(name) for name in self.scope.reads(self.past)]
        is_cache = any(isinstance(use, ast.Attribute) and use.attr not in _PAIR_METHODS for use in uses)
        is_cache |= any(match.calls(use, "read_layer", "write_layer") for use in uses)
        annotation = self.scope.parameters[self.past].annotation
        is_cache |= annotation is not None and "Cache" in ast.unparse(annotation) and not self.scope.writes(self.past)
        results = map(self.module.resolve, self.scope.results)
        tuples = [result for result in results if isinstance(result, ast.Tuple)]
        if any(len(item.elts) > 2 or self.past in map(match.dotted, item.elts) for item in tuples):
            return AttentionConvention.CACHE if is_cache else AttentionConvention.TUPLE
        is_recent = self.past == "past_key_values" or "position_embeddings" in self.scope.parameters
        if is_cache and self.past == "layer_past" and any(exit.extras for exit in self.exits or ()):
            return AttentionConvention.CACHE
        return (
            AttentionConvention.INTERFACE
            if is_recent or (is_cache and tuples)
            else AttentionConvention.CACHE
            if is_cache
            else AttentionConvention.TUPLE
        )

    @cached_property
    def exits(self) -> list[Exit] | None:
        return find_exits(self.module, self.scope, is_neox=self.past == "layer_past")

    def cache(self, target: Release) -> str:
        """The parameter that holds the `Cache` after the rewrite."""
        return (self.family and self.family.cache_keyword) or history.cache_keyword(target)

    def takes_keyword(self, target: Release) -> bool:
        """Whether the forward already looks for the cache under the target's keyword."""
        keyword = "layer_past" if self.past == "layer_past" else self.cache(target)
        words = {*self.scope.parameters, *self.scope.strings}
        return self.convention is AttentionConvention.INTERFACE and keyword in words

    def pair(self, target: Release) -> str:
        """The variable that holds a tuple-era layer's own (key, value) after the rewrite."""
        return self.past if self.past != self.cache(target) else "past_pair"

    @cached_property
    def obstacle(self) -> tuple[str, str] | None:
        """Why the forward cannot be rewritten at all, and what to do."""
        by_hand = "port it by hand, or run the original with `kvcompat run`"
        if self.family is None and self.models - families.MODELS.keys():
            return f"attention for {', '.join(sorted(self.models))} is not rewritten", by_hand
        if self.family is None:
            return "cannot tell which model this attention is for", f"import that model's attention class, or {by_hand}"
        if caller := partners.direct_caller(self.module, self.owner or self.function):
            where = "this file" if caller is self.module else caller.path.name
            return f"this attention is also called directly, in {where}", "port the two together, by hand"
        if handed_on := partners.delegate(self.module, self.scope, self.hidden, self.past):
            return f"this hands the cache on to `{ast.unparse(handed_on)}`, which may be a stock forward", by_hand
        if not self.this:
            return "cannot tell which variable is the attention module", by_hand
        if self.convention is not AttentionConvention.INTERFACE and self.exits is None:
            return "what this attention returns is not spelled out in its return statements", by_hand
        return None


def _planted(module: Module) -> set[str]:
    """The attributes that a file sets on objects which may be attention modules."""
    stored = ((node, match.dotted(node.value)) for node in module.nodes(ast.Attribute) if not match.is_read(node))
    return {
        node.attr
        for node, holder in stored
        if not (holder == "self" and module.owner(node)) and not holder.endswith(("config", "cfg", "args"))
    }


def all_forwards(module: Module) -> list[Forward]:
    """Every function with the shape of an attention forward, whoever calls it."""
    return module.memo(all_forwards, lambda: [f for scope in module.scopes.values() if (f := _forward(module, scope))])


def forwards(module: Module) -> list[Forward]:
    """The attention forwards that a decoder layer of transformers will call."""
    return [] if relevance.has_own_model(module) else all_forwards(module)


def legacy_forwards(module: Module) -> list[Forward]:
    """Those from before the attention interface of 4.48 that can be rewritten."""
    usable = (
        item for item in forwards(module) if item.convention is not AttentionConvention.INTERFACE and not item.obstacle
    )
    return module.memo(legacy_forwards, lambda: list(usable))


def forward_around(module: Module, node: ast.AST) -> Forward | None:
    """The forward that contains this node, or whose class does."""
    homes = module.memo(forward_around, lambda: {item.owner or item.function: item for item in all_forwards(module)})
    return next((homes[item] for item in module.ancestors(node) if item in homes), None)


def is_mask_row(module: Module, node: ast.expr) -> bool:
    """The third index in `attention_mask[:, :, rows, :length]`: in 4.38 alone the mask was square."""
    index = module.parent(node)
    cut = module.parent(index)
    is_third = isinstance(index, ast.Tuple) and index.elts[2:3] == [node]
    return is_third and isinstance(cut, ast.Subscript) and "mask" in match.last_name(cut.value)


def is_layer_forward(scope: Scope) -> bool:
    return any(
        match.called(call) in _LAYER_PARTS and isinstance(call.func, ast.Attribute) for call in scope.nodes(ast.Call)
    )


def cache_parameter(scope: Scope) -> str:
    return next((name for name in relevance.CACHE_KEYWORDS if name in scope.parameters), "")


def _forward(module: Module, scope: Scope) -> Forward | None:
    function, names, past = scope.function, scope.parameters.keys(), cache_parameter(scope)
    if not function or not past or names & {"input_ids", "inputs_embeds"} or is_layer_forward(scope):
        return None
    if isinstance(module.parent(function), ast.ClassDef) and function.name != "forward":
        return None
    if "hidden_states" not in names and not (past == "layer_past" and "attention_mask" in names):
        return None
    if past == "past_key_values" and not scope.members & {*PROJECTIONS, "layer_idx"}:
        return None  # a stack of layers, or a helper that takes the whole cache
    return Forward(module, scope, function, past)
