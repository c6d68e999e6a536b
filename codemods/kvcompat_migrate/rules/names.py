"""Imports of names that the target lacks, checked against the whole table in `history/removed.txt`."""

import ast
import builtins
import re
from typing import Any

import libcst as cst

from kvcompat import history
from kvcompat.history import names
from kvcompat.history.advice import advice_for
from kvcompat.history.families import past_of
from kvcompat.history.releases import spell
from kvcompat_migrate.analysis.module import Module
from kvcompat_migrate.plan import HELPERS, TAG, Leftover, Plan, Rule, marked, quoted, todos_above
from kvcompat_migrate.tree import dotted

_HELPERS = {
    r"(?!.*(?:bloom|falcon|mpt)).*\._make_causal_mask": "make_causal_mask",
    r"(?!.*(?:bloom|falcon|mpt)).*\._expand_mask": "expand_mask",
}
_VALUES = {
    r"\w+_(?:DOCSTRING|EXAMPLE|SAMPLE|FOR_DOC)": '""',
    r"\w+_ARCHIVE_LIST": "[]",
    r"\w+_ARCHIVE_MAP": "{}",
    r"is_(?:torch_fx|torch_sdpa|safetensors)_available": "lambda: True",
    r"is_(?:tf|flax)_available": "lambda: False",
    r"get_embed_positions": "lambda table, ids: table.to(ids.device).repeat(len(ids), 1, 1)",
    r"LossKwargs|KwargsForCausalLM": '__import__("typing").TypedDict("LossKwargs", {}, total=False)',
}
#: Each is imported under the old name.
_SUCCESSORS = {
    "is_flash_attn_available": "transformers.utils.is_flash_attn_2_available",
    "LogitsWarper": "transformers.LogitsProcessor",
    "AutoModelForVision2Seq": "transformers.AutoModelForImageTextToText",
    **{
        f"{it}DecoderOnlyOutput": "transformers.generation.GenerateDecoderOnlyOutput"
        for it in ("GreedySearch", "Sample")
    },
    **{
        f"{it}EncoderDecoderOutput": "transformers.generation.GenerateEncoderDecoderOutput"
        for it in ("GreedySearch", "Sample")
    },
    **{f"{it}Output": "transformers.generation.utils.GenerateNonBeamOutput" for it in ("GreedySearch", "Sample")},
}
_BACKEND = re.compile(r"(\w+?)(FlashAttention2|SdpaAttention)")
_SHOWN_BY_STAR = re.compile(
    r"torch|nn|math|repeat_kv|rotate_half|apply_rotary_pos_emb|\w*Cache|\w+(?:Attention|Layer|MLP|RMSNorm|RotaryEmbedding|Config|WithPast)|Optional|Union|ACT2FN|logging"
)


def spell_out_stars(module: Module) -> cst.Module | None:
    """`import *` from a modeling file gave all its names, and now gives its models alone."""
    stars = [it for it in module.all(cst.ImportFrom) if isinstance(it.names, cst.ImportStar)]
    stock = [it for it in stars if re.fullmatch(r"transformers\.models\.\w+\.modeling_\w+", dotted(it.module))]
    if len(stock) != 1 or module.is_ignored(stock[0]) or not module.may_be_before(history.VERSION_FIVE):
        return None
    home = dotted(stock[0].module)
    bound = {it.name.value for kind in (cst.FunctionDef, cst.ClassDef, cst.Param) for it in module.all(kind)}  # type: ignore[attr-defined]
    bound |= module.imports.keys() | vars(builtins).keys()
    free = [
        name
        for name, uses in module.variables.items()
        if uses and name not in bound and not any(map(module.is_stored, uses))
    ]
    wanted = sorted(
        name for name in free if name in names.lifetimes(home) or (len(stars) == 1 and _SHOWN_BY_STAR.fullmatch(name))
    )
    if not wanted:
        return None
    line = module.statement(stock[0])
    added = cst.parse_statement(f"from {home} import {', '.join(wanted)}")
    return module.root.deep_replace(line, cst.FlattenSentinel([line, added]))  # type: ignore[type-var,return-value]


def _is_gone(plan: Plan, path: str) -> bool:
    home, _, name = path.rpartition(".")
    is_stub = name == "SinkCache"  # it stayed for a while as a class that only raises
    return path.startswith("transformers.") and (is_stub or names.lifetime(home, name).last < plan.options.target)


def _new_home(plan: Plan, path: str) -> str | None:
    home, _, name = path.rpartition(".")
    if name in _SUCCESSORS:
        return _SUCCESSORS[name]
    removed = names.removed_from(home, plan.options.target).get(name)
    for other in removed.homes if removed and removed.homes != ("=",) else ():
        found = removed.called if other == "import" else f"{other}.{removed.called}"  # type: ignore[union-attr]
        if not _is_gone(plan, found):
            return found
    return None


def _value(plan: Plan, path: str) -> tuple[str, list[str], str] | None:
    """An expression for a removed name, the helpers in it, and the stock class that it needs from the same module."""
    home, _, name = path.rpartition(".")
    removed = names.removed_from(home, plan.options.target).get(name)
    if removed and removed.homes == ("=",):
        return repr(ast.literal_eval(removed.called)), [], ""
    if found := _BACKEND.fullmatch(name):
        stock, backend = f"{found[1].replace('Opt', 'OPT')}Attention", "sdpa" if "Sdpa" in name else "flash_attention_2"
        return f'backend_class({{}}{stock}, "{backend}")', ["backend_class"], stock
    family = home.rpartition("modeling_")[2]
    if name.endswith("_ATTENTION_CLASSES") and (past := past_of(family)):
        stock = past.at(plan.options.target)["attention"]
        return f"attention_classes({{}}{stock})", ["attention_classes"], stock
    if name == "logger":
        return f'__import__("logging").getLogger("{home}")', [], ""
    if name == "_crop_past_key_values":
        return "lambda model, past, length: crop_cache(past, length)", ["crop_cache"], ""
    if helper := next((it for pattern, it in _HELPERS.items() if re.fullmatch(pattern, path)), None):
        return helper, [helper], ""
    return next(((it, [], "") for pattern, it in _VALUES.items() if re.fullmatch(pattern, name)), None)


def _gone(plan: Plan, path: str) -> tuple[str, str]:
    home, _, name = path.rpartition(".")
    last = min(names.lifetime(home, name).last, plan.options.target)
    advice = advice_for(path, plan.options.target) or f"copy it from transformers {spell(last)}"
    return f"`{name}` is gone from `{home}`", advice


def _is_optional(module: Module, node: Any) -> bool:
    """Whether the code has a replacement ready. Other handlers would only switch off what used to work."""
    for guard in module.ancestors(node):
        if isinstance(guard, cst.If) and re.search("version|hasattr", module.root.code_for_node(guard.test), re.I):
            return True
        handlers = "".join(map(module.root.code_for_node, guard.handlers)) if isinstance(guard, cst.Try) else ""
        if re.search(r"^\s*(?:from|import|def|class) ", handlers, re.M):
            return True
    return False


def _import_line(path: str, name: str) -> Any:
    home, _, last = path.rpartition(".")
    return cst.parse_statement(
        (f"from {home} import {last}" if home else f"import {last}") + f" as {name}" * (name != last)
    )


def _import(plan: Plan, node: cst.ImportFrom, alias: cst.ImportAlias) -> bool:
    """Returns whether the name is to be taken out of the statement."""
    module, home = plan.module, dotted(node.module)
    name, path = alias.evaluated_alias or dotted(alias.name), f"{home}.{dotted(alias.name)}"
    uses, line = module.variables[name], module.statement(node)
    is_exported = module.path.name == "__init__.py" or re.search(rf"""["']{name}["']""", module.code)
    is_dropped = bool(uses) and plan.replaced.issuperset(uses)
    is_flash = (
        name == "_flash_attention_forward"
        and plan.crosses(history.EXACT_FLASH_WINDOW)
        and not module.roles.is_whole_model
    )
    is_gone = _is_gone(plan, path) and not _is_optional(module, node)
    if not (is_gone or is_dropped or is_flash):
        return False
    if (is_dropped or not uses) and not is_exported and not module.project.takes_from(module.path, name):
        return True
    if is_flash:
        plan.after[line].append(cst.parse_statement(f"{name} = flash_attention"))
        plan.needs[line].add((HELPERS, "flash_attention"))
    elif not is_gone:
        return False
    elif found := _new_home(plan, path):
        plan.after[line].append(_import_line(found, name))
    elif value := _value(plan, path):
        code, helpers, stock = value
        if stock:
            is_here = any(
                it is node and dotted(other.name) == stock and not other.asname for it, other in module.from_imports()
            )
            plan.after[line] += [] if is_here else [_import_line(f"{home}.{stock}", f"_{stock}")]
            code = code.replace("{}", "" if is_here else "_", 1)
        plan.after[line].append(cst.parse_statement(f"{name} = {code}"))
        plan.needs[line] |= {(HELPERS, it) for it in helpers}
    else:
        leftover = Leftover(plan.rule, *_gone(plan, path), alias)
        plan.leftovers.append(leftover)
        plan.after[line].append(marked(f"{name} = unported({quoted(leftover.text)})", leftover))
        plan.needs[line].add((HELPERS, "unported"))
    return True


def _without(node: cst.ImportFrom, places: set[int]) -> Any:
    aliases: Any = node.names
    kept = [it for place, it in enumerate(aliases) if place not in places]
    if not kept:
        return cst.RemoveFromParent()
    return node.with_changes(names=[*kept[:-1], kept[-1].with_changes(comma=aliases[-1].comma)])


def _decorators(plan: Plan) -> None:
    """`auto_docstring` complains of every old parameter, and `check_model_inputs` was split in two."""
    module = plan.module
    for node, path in module.stock_references if plan.crosses(history.NO_CACHE_POSITION) else ():
        decorator = module.parents[module.call_of(node) or node]
        if not isinstance(decorator, cst.Decorator):
            continue
        if path.endswith(".auto_docstring") and plan.crosses(history.PLAIN_KEYWORD):
            plan.replaced.add(node)
            plan.edit(decorator, lambda new: cst.RemoveFromParent())
        elif path.endswith(".check_model_inputs"):
            plan.replace(node, "capture_outputs", "capture_outputs", home="transformers.utils.output_capturing")
            plan.edit(
                decorator,
                lambda new: cst.FlattenSentinel([cst.Decorator(cst.Name("merge_with_config_defaults")), new]),
                "merge_with_config_defaults",
                home="transformers.utils.generic",
            )


def _removed(plan: Plan) -> None:
    module = plan.module
    _decorators(plan)
    for node in module.all(cst.ImportFrom):
        if node.relative or not dotted(node.module).startswith("transformers") or module.is_ignored(node):
            continue
        if isinstance(node.names, cst.ImportStar):
            if _is_gone(plan, dotted(node.module)):
                plan.leave(node, *_gone(plan, dotted(node.module)))
        elif places := {place for place, alias in enumerate(node.names) if _import(plan, node, alias)}:
            plan.edit(node, lambda new, places=places: _without(new, places))  # type: ignore[misc]
    for plain in module.all(cst.Import):
        for path in (dotted(it.name) for it in plain.names if _is_gone(plan, dotted(it.name))):
            if not _is_optional(module, plain):
                plan.leave(plain, *_gone(plan, path))
    for use, path in module.stock_references:
        is_first = isinstance(use, cst.Attribute) and not _is_gone(plan, module.origin(use.value))
        if not is_first or use in plan.replaced or not _is_gone(plan, path) or _is_optional(module, use):
            continue
        value = None if module.is_stored(use) else _value(plan, path)
        if value:
            code = value[0].replace("{}", f"{dotted(use.value)}.", 1) if value[2] else value[0]
            plan.replace(use, code, *value[1])
        else:
            plan.leave(use, *_gone(plan, path))


def _todo(plan: Plan) -> None:
    module = plan.module
    header = [it.comment.value for it in module.root.header if it.comment and TAG in it.comment.value]
    kinds = (cst.SimpleStatementLine, cst.FunctionDef, cst.ClassDef, cst.If, cst.For, cst.While, cst.With, cst.Try)
    places = [(it, text) for kind in kinds for it in module.all(kind) for text in todos_above(it)]
    for node, text in [*((module.root, it) for it in header), *places] if TAG in module.code else ():
        note = text.partition(TAG)[2].strip().rstrip(".")
        plan.leftovers.append(Leftover(plan.rule, f"still marked: {note}", "then delete the comment", node))


REMOVED = Rule(
    "removed-names",
    "replace imports of names that are gone",
    ("transformers", "import *", "auto_docstring", "check_model_inputs", "_flash_attention_forward"),
    _removed,
)
TODO = Rule("todo", "report the places that still carry a TODO(kvcompat) comment", (TAG,), _todo)
