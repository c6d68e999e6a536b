"""Model classes: how `generate` calls them, how they build masks, and how they are loaded."""

import re
from functools import partial

import libcst as cst

from kvcompat import history
from kvcompat.history import migration
from kvcompat_migrate.analysis.caches import KEYWORD
from kvcompat_migrate.analysis.roles import STOCK_MODEL
from kvcompat_migrate.plan import Plan, Rule, call
from kvcompat_migrate.rules import generation_defaults
from kvcompat_migrate.rules.shared import BY_HAND, leave_dead_patches, restore, rewrites_keyword_only
from kvcompat_migrate.tree import called, dotted, keywords, last_name, parameters, positional, string

_MASK_METHODS = ("_prepare_decoder_attention_mask", "_update_causal_mask")
_INHERITED = ("get_head_mask", "get_extended_attention_mask", "invert_attention_mask")
_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_READERS = (
    "_extract_past_from_model_output",
    "_get_initial_cache_position",
    "_extend_attention_mask",
    "_extend_token_type_ids",
)
_LOOPS = ("greedy_search", "_greedy_search", "beam_search", "beam_sample", "contrastive_search", "assisted_decoding")
_GONE_METHODS = ("_get_logits_warper", "_validate_model_class", "_temporary_reorder_cache", "from_batch_splits")
_GONE_KEYWORDS = ("load_in_4bit", "load_in_8bit", "use_flash_attention_2")


def _tests_for_none(plan: Plan, function: cst.FunctionDef) -> bool:
    tests = (plan.module.parents[it] for it in plan.module.uses(function, KEYWORD))
    return any(isinstance(it, cst.Comparison) and dotted(it.comparisons[0].comparator) == "None" for it in tests)


def _forward(plan: Plan) -> None:
    module = plan.module
    if not (plan.crosses(history.PLAIN_KEYWORD) or module.release < plan.options.target):
        return
    for function in module.roles.model_forwards:
        is_open = module.may_be_before(history.STARTS_WITH_A_CACHE) and not module.is_before(
            history.STARTS_WITH_A_CACHE
        )
        plan.decorate(
            function,
            "old_forward",
            plan.stamp,
            *["starts_with_none=True"] * (is_open and _tests_for_none(plan, function)),
        )
        owner, takes_labels = module.owner(function), function.params.star_kwarg and "labels" in parameters(function)
        if (
            owner
            and takes_labels
            and module.is_before(migration.GENERIC_PREPARATION)
            and "accepts_loss_kwargs" not in module.code
            and not module.is_ignored(function)
        ):
            plan.before[function].append(
                cst.parse_statement(
                    "accepts_loss_kwargs = False  # or Trainer leaves it to this forward to average the loss"
                )
            )


def _masks(plan: Plan) -> None:
    module = plan.module
    if module.release < plan.options.target and module.is_before(history.NO_CACHE_POSITION):
        restore(
            plan,
            (*_MASK_METHODS, *_INHERITED, "_use_sdpa", "_use_flash_attention_2"),
            lambda it: not (module.roles.is_whole_model and dotted(it) == "self"),
        )
    if module.may_be_before(history.NO_CACHE_POSITION):
        leave_dead_patches(plan, _MASK_METHODS)
    for node, path in module.stock_references:
        use = module.call_of(node)
        if use and re.search(r"\.create_\w*mask\w*$", path) and not rewrites_keyword_only(plan):
            is_named = keywords(use).keys() & {KEYWORD, "input_embeds", "cache_position"}
            is_unpacked = any(it.star == "**" and dotted(it.value) in module.caches.dictionaries for it in use.args)
            if module.release < plan.options.target and (
                is_named or is_unpacked or module.is_before(history.VERSION_FIVE)
            ):
                plan.wrap(node, "old_call")


def _generate(plan: Plan) -> None:
    module, roles = plan.module, plan.module.roles
    if not (plan.crosses(history.PLAIN_KEYWORD) or module.release < plan.options.target):
        return
    is_old = module.is_before(history.NEXT_SEQUENCE_LENGTH)
    mentions = (
        *(it for it in module.all(cst.Name) if it.value == KEYWORD),
        *(it for it in module.all(cst.SimpleString) if string(it) == KEYWORD),
    )
    naming = {module.scopes[it] for it in mentions if not module.around(it, cst.Decorator)}
    for functions, helper in ((roles.preparations, "old_inputs"), (roles.updates, "old_update")):
        for function in (it for it in functions if is_old or it in naming):
            plan.decorate(function, helper, plan.stamp)
    for method in filter(module.call_of, module.attributes(*_STEPS)):
        if is_old or module.scopes[method] in naming:
            plan.wrap(method, "old_call")
    if module.is_before(history.NO_CACHE_POSITION):
        restore(plan, _READERS)
    if not module.is_before(history.VERSION_FIVE):
        return
    for cls in roles.classes.values():
        bases = roles.stock_bases(cls)
        can_generate = any(re.search("GenerationMixin|ForCausalLM|LMHead|ForConditional", it) for it in bases)
        is_model = any(it.endswith("PreTrainedModel") for it in bases)
        if is_model and not can_generate and _STEPS[0] in roles.methods(cls):
            plan.add_base(cls, "GenerationMixin", is_first=False, home="transformers")
        if can_generate and (dead := roles.methods(cls).keys() & {*_LOOPS, "sample", "_sample"}):
            plan.leave(cls, f"`generate` no longer runs this `{min(dead)}` as it did", BY_HAND)
    for node in module.attributes(*_LOOPS, *_GONE_METHODS, "sample", "_sample"):
        name = node.attr.value
        is_patch = module.is_stored(node) and (name in _LOOPS or module.stock_name(node.value))
        is_gone = (
            "sample" not in name
            and module.call_of(node)
            and not module.has(rf"def {name}\(")
            and not module.origin(node)
        )
        if (is_patch and module.stock_name(node.value)) or is_gone or (is_patch and not module.has(rf"\.{name}\(")):
            plan.leave(node, f"`generate` no longer has `{name}`", BY_HAND)


def _has_mutable_field(cls: cst.ClassDef) -> bool:
    lines = (it.body[0] for it in cls.body.body if isinstance(it, cst.SimpleStatementLine))
    return any(isinstance(it, cst.AnnAssign) and isinstance(it.value, cst.Dict | cst.List) for it in lines)


def _buffers(plan: Plan) -> None:
    module, roles = plan.module, plan.module.roles
    if not module.may_be_before(history.VERSION_FIVE) or plan.options.target < history.VERSION_FIVE:
        return
    is_old = module.is_before(history.VERSION_FIVE)
    has_buffers = "register_buffer" in module.code
    builds = has_buffers or "_tied_weights_keys" in module.code or "_init_weights" in module.code
    for cls in roles.classes.values():
        bases = [module.stock_name(it.value) for it in cls.bases]
        is_own = any(it.endswith("PreTrainedModel") for it in bases)
        if (is_own and (is_old or has_buffers or "post_init" not in module.code)) or (
            is_old and builds and any(map(STOCK_MODEL.fullmatch, bases))
        ):
            plan.add_base(cls, "OldModel")
        elif "PretrainedConfig" in bases and (is_old or "rope_scaling" in module.code or _has_mutable_field(cls)):
            plan.add_base(cls, "OldConfig")
    owners = set(map(module.owner, roles.patches)) - {None}
    for node in filter(None, map(module.call_of, module.attributes("register_buffer"))):
        is_saved = module.owner(module.scopes[node]) in owners and len(node.args) == 2
        if is_saved and string(node.args[0].value) in ("bias", "masked_bias"):  # stock checkpoints no longer hold these
            plan.add_argument(node, "persistent=False")


def _loading_keywords(plan: Plan, node: cst.Call) -> None:
    names = keywords(node).keys()
    quantizes = {it for it in names if re.match("load_in_|quantization_config|bnb_|llm_int8", it)}
    for arg in (it for it in node.args if it.keyword and it.keyword.value in _GONE_KEYWORDS):
        name = dotted(arg.keyword)
        if name in quantizes and len(quantizes) == 1:
            keyword, value = "quantization_config", f"BitsAndBytesConfig({name}=True)"
            plan.needs[arg] |= set() if dotted(arg.value) == "False" else {("transformers", "BitsAndBytesConfig")}
        elif name not in quantizes and "attn_implementation" not in names:
            keyword, value = "attn_implementation", '"flash_attention_2"'
        else:
            plan.leave(node, f"`from_pretrained` no longer takes `{name}`", "merge it into the keyword beside it")
            continue
        plan.edit(arg, partial(_switch, keyword, cst.parse_expression(value)))
    if not names & {"dtype", "torch_dtype"} and not any(it.star for it in node.args) and not quantizes:
        plan.add_argument(node, 'dtype="float32"')


def _switch(keyword: str, value: cst.BaseExpression, flag: cst.Arg) -> cst.Arg:
    test = (
        flag.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        if isinstance(flag.value, cst.IfExp)
        else flag.value
    )
    constant = {"True": value, "False": cst.Name("None")}.get(dotted(test))
    return flag.with_changes(keyword=cst.Name(keyword), value=constant or cst.IfExp(test, value, cst.Name("None")))


def _weights(plan: Plan) -> None:
    module = plan.module
    for target in module.attributes("output_attentions"):
        statement = module.parents[module.parents[target]]
        if (
            isinstance(statement, cst.Assign)
            and len(statement.targets) == 1
            and module.is_stored(target)
            and last_name(target.value) == "config"
        ):
            plan.edit(
                statement,
                lambda new: cst.Expr(call("ask_for_weights", new.targets[0].target.value, new.value)),
                "ask_for_weights",
            )


def _defaults(plan: Plan) -> None:
    module = plan.module
    if module.may_be_before(history.NO_WEIGHTS_UNDER_SDPA):
        _weights(plan)
    if not plan.crosses(history.VERSION_FIVE):
        return
    generation_defaults.run(plan)
    for method in module.attributes("from_pretrained", "apply_chat_template"):
        node = module.call_of(method)
        if node is None:
            continue
        names, is_open = keywords(node), any(it.star for it in node.args)
        if called(node) == "apply_chat_template":
            if (
                not is_open
                and "return_dict" not in names
                and dotted(names.get("tokenize")) != "False"
                and len(positional(node)) == 1
            ):
                plan.add_argument(node, "return_dict=False")
        elif names.keys() & _GONE_KEYWORDS and (
            module.stock_name(method.value) or dotted(method.value).endswith("ForCausalLM")
        ):
            _loading_keywords(plan, node)
        elif not is_open and not names.keys() & {"dtype", "torch_dtype", "quantization_config"}:
            stock = [
                module.stock_name(method.value),
                *module.roles.stock_bases(module.roles.classes.get(dotted(method.value))),
            ]
            is_model = any(re.fullmatch(r"\w*(?:Model|Model(?:For|With)\w+|For[A-Z]\w+)", it) for it in stock)
            if is_model or (dotted(method.value).endswith("ForCausalLM") and "Peft" not in dotted(method.value)):
                plan.add_argument(node, 'dtype="float32"')


FORWARD = Rule("model-forward", "let generate call a model's old forward", (KEYWORD,), _forward)
MASKS = Rule(
    "mask-builders",
    "restore the mask methods, and adapt calls of create_causal_mask",
    (*_MASK_METHODS, *_INHERITED, "masking_utils"),
    _masks,
)
GENERATE = Rule(
    "generate-hooks",
    "adapt the methods that generate calls, and calls of them",
    (*_STEPS, *_READERS, *_LOOPS, *_GONE_METHODS),
    _generate,
)
BUFFERS = Rule(
    "unsaved-buffers",
    "keep the buffers, tied weights and settings of old model and config classes",
    ("PreTrainedModel", "PretrainedConfig", "register_buffer"),
    _buffers,
)
DEFAULTS = Rule(
    "old-defaults",
    "name the dtype and the chat template's result that were the default",
    ("from_pretrained", "apply_chat_template", "output_attentions", *generation_defaults.WORDS),
    _defaults,
)
