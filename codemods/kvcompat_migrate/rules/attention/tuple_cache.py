"""Up to 4.35 attention got its own (key, value) and returned the next. Now it updates a shared `Cache`."""

import ast
from itertools import pairwise

from kvcompat.history.rewritten import OPT
from kvcompat_migrate.analysis import attention
from kvcompat_migrate.analysis.append import (
    TOKEN_AXES,
    Append,
    asks_for_past,
    concatenation,
    find_append,
    part_of_past,
)
from kvcompat_migrate.analysis.attention import AttentionConvention, Forward
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_BY_HAND = "keep it in a Cache subclass of your own, or run the original with `kvcompat run`"


def run(plan: Plan) -> None:
    for forward in attention.legacy_forwards(plan.module):
        if forward.convention is AttentionConvention.TUPLE:
            _check(plan, forward)
            _rewrite(plan, forward)
        else:
            _check_returns_its_cache(plan, forward)


def _check_returns_its_cache(plan: Plan, forward: Forward) -> None:
    for write in forward.scope.writes(forward.past):
        if not match.calls(plan.module.value_of(write), "getattr"):
            plan.leave(write, "the cache is replaced, but attention no longer returns it", "change it in place")
    for exit in forward.exits or ():
        assert exit.present
        for value in match.branches(plan.module.resolve(exit.present)):
            if match.dotted(value) != forward.past and not match.is_none(value) and forward.past != "layer_past":
                plan.leave(
                    exit.statement, "attention can no longer return another cache", "change the given one in place"
                )


def _check(plan: Plan, forward: Forward) -> None:
    """A `Cache` holds two tensors a layer, with the tokens on the last axis but one."""
    module, scope = plan.module, forward.scope
    for read in scope.reads(forward.past):
        parent = module.parent(read)
        unpacked = found[0] if (found := match.assignment(parent)) else None
        size = match.axis_size(module.parent(module.parent(parent)))
        if (part_of_past(forward, parent) or 0) not in (0, 1) or (
            isinstance(unpacked, ast.Tuple) and not match.is_pair(unpacked)
        ):
            plan.leave(read, "the cache holds more than a key and a value", _BY_HAND)
        elif isinstance(parent, ast.Attribute) or (size is None and _is_object(plan, parent)):
            plan.leave(read, "the cache holds objects of this project, not tensors", _BY_HAND)
        elif match.calls(module.receiver(read), "isinstance"):
            plan.leave(read, "this forward already tests what kind of cache it has", "keep only the branch for a Cache")
    for call in scope.nodes(ast.Call):
        cat = concatenation(call)
        if cat and forward.past in match.names_in(module.resolve(cat[0])) and cat[2] not in TOKEN_AXES:
            plan.leave(call, "the cache does not have its tokens on axis 2", _BY_HAND)
    kept = [value for exit in forward.exits or () for value in _values(plan, forward, exit.present)]
    for value in kept:
        if isinstance(value, ast.Tuple | ast.List) and not match.is_pair(value):
            plan.leave(value, "the cache holds more than a key and a value", _BY_HAND)
    if all(match.is_none(value) for value in kept):
        plan.leave(forward.function, "this attention never fills the cache", "call update(), or raise if given a cache")
    if (pair := forward.pair(plan.target)) != forward.past:
        plan.claim(forward.function, pair)


def _is_object(plan: Plan, part: ast.AST) -> bool:
    member = plan.module.parent(part)
    return (
        isinstance(part, ast.Subscript)
        and isinstance(member, ast.Attribute)
        and member.attr in ("cat", "append", "update")
    )


def _values(plan: Plan, forward: Forward, node: ast.expr | None) -> list[ast.expr]:
    """What a returned expression may have been assigned."""
    values = []
    for branch in match.branches(node) if node else ():
        writes = forward.scope.writes(branch.id) if isinstance(branch, ast.Name) else None
        assigned = [branch] if writes is None else [plan.module.value_of(write) or write for write in writes]
        values += [item for value in assigned for item in match.branches(value)]
    return values


def _rewrite(plan: Plan, forward: Forward) -> None:
    module, scope = plan.module, forward.scope
    cache, pair = forward.cache(plan.target), forward.pair(plan.target)
    dead = _cross_attention(plan, forward)
    append = find_append(forward, dead)
    names = [*scope.reads(forward.past), *scope.writes(forward.past)]
    if not append:
        _read_layer(plan, forward, names)
        _write_back(plan, forward)
        return

    _update(plan, forward, append, dead)
    gone = [append.test.test, *append.cats, *(part for branch in dead for part in (branch.test, *branch.body))]
    if _is_changed_later(plan, forward, append):
        _write_back(plan, forward)
    else:
        gone += filter(None, (append.store, *(exit.present for exit in forward.exits or ())))
        plan.delete(*filter(None, [append.store]))
    names = [name for name in names if not any(module.contains(node, name) for node in gone)]
    stored = append.store.lineno if append.store and append.present == forward.past else float("inf")
    is_conditional = isinstance(append.store, ast.If) and not append.store.orelse
    incoming = [name for name in names if name.lineno < stored]
    lengths = _lengths(plan, forward, incoming, append)
    if lengths is None or (is_conditional and len(incoming) < len(names)):
        _read_layer(plan, forward, names)
        return
    for node in lengths:
        if match.dotted(node) != forward.past:
            plan.replace(node, f"{cache}.get_seq_length({forward.layer_idx})")
        else:
            plan.replace(node, cache if isinstance(module.parent(node), ast.Compare) else f"{cache} is not None")
    for name in names:
        if name not in incoming:
            plan.replace(name, pair)


def _read_layer(plan: Plan, forward: Forward, names: list[ast.Name]) -> None:
    pair = forward.pair(plan.target)
    plan.insert_first(
        forward.function, f"{pair} = {plan.name('read_layer')}({forward.cache(plan.target)}, {forward.layer_idx})"
    )
    for name in names:
        plan.replace(name, pair)


def _write_back(plan: Plan, forward: Forward) -> None:
    for exit in forward.exits or ():
        assert exit.present
        present = ast.unparse(exit.present)
        if forward.past in match.names_in(exit.present) and present != forward.past != forward.pair(plan.target):
            plan.leave(exit.statement, "the new cache is computed in the result itself", "give it a variable first")
        present = forward.pair(plan.target) if present == forward.past else present
        line = f"{plan.name('write_layer')}({forward.cache(plan.target)}, {forward.layer_idx}, {present})"
        plan.insert_before(exit.statement, line)


def _is_changed_later(plan: Plan, forward: Forward, append: Append) -> bool:
    """Whether the pair may be another, or be looked at, by the time it is returned. That is how old code evicts."""
    if not append.store:
        return False
    returned = [exit.present for exit in forward.exits or ()]
    uses = (*forward.scope.reads(append.present), *forward.scope.writes(append.present))
    return any(use.lineno > (append.store.end_lineno or 0) and use not in returned for use in uses)


def _update(plan: Plan, forward: Forward, append: Append, dead: list[ast.If]) -> None:
    cache, both = forward.cache(plan.target), f"{append.key}, {append.value}"
    plan.replace(append.test.test, f"{cache} is not None")
    plan.replace(append.cats[-1], f"{both} = {cache}.update({both}, {forward.layer_idx})")
    plan.delete(*append.cats[:-1])
    if dead:
        plan.keep_only(dead[0], append.test)


def _cross_attention(plan: Plan, forward: Forward) -> list[ast.If]:
    """OPT copied its attention from BART, with leading branches for an encoder that it does not have."""

    def needs_encoder(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return any(map(needs_encoder, test.values))
        return ast.unparse(plan.module.resolve(test)) == "key_value_states is not None"

    def goes_on(branch: ast.If) -> bool:
        return len(branch.orelse) == 1 and plan.source.code(branch.orelse[0]).startswith("elif")

    tests = forward.scope.nodes(ast.If) if forward.family is OPT else []
    dead = [test for test in tests if needs_encoder(test.test) and goes_on(test)]
    return dead if all(after is before.orelse[0] for before, after in pairwise(dead)) else []


def _lengths(plan: Plan, forward: Forward, reads: list[ast.Name], append: Append) -> list[ast.expr] | None:
    """The nodes to rewrite, if the past is only measured, and in ways for which no past is the same as an empty one."""
    module, found = plan.module, []
    for read in reads:
        measure = module.parent(module.parent(module.parent(read)))
        if (
            isinstance(measure, ast.Call)
            and isinstance(outer := module.parent(measure), ast.Subscript)
            and not measure.args
        ):
            measure = outer
        if _is_length(forward, measure) and read.lineno < append.test.lineno and isinstance(measure, ast.expr):
            found.append(measure)
            continue
        test = module.parent(read) if isinstance(module.parent(read), ast.Compare) else read
        flag = match.assignment(module.parent(test))
        tests = forward.scope.reads(match.dotted(flag[0])) if flag and test is not read else [test]
        if not all(item is append.test.test or _guards_length(plan, forward, item) for item in tests):
            return None
        found.append(read)
    return found


def _is_length(forward: Forward, node: ast.AST | None) -> bool:
    size = match.axis_size(node)
    return size is not None and size[1] in TOKEN_AXES and part_of_past(forward, size[0]) in (0, 1)


def _guards_length(plan: Plan, forward: Forward, test: ast.AST) -> bool:
    guard = plan.module.parent(test)
    if isinstance(guard, ast.IfExp) and guard.test is test and ast.unparse(test) == f"{forward.past} is None":
        return match.integer(guard.body) == 0 and _is_length(forward, guard.orelse)
    if not isinstance(guard, ast.If | ast.IfExp) or guard.test is not test or not asks_for_past(forward, guard.test):
        return False
    if isinstance(guard, ast.IfExp):
        return _is_length(forward, guard.body) and match.integer(guard.orelse) == 0
    if guard.orelse or len(guard.body) > 1:
        return False
    statement = guard.body[0]
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add) and _is_length(forward, statement.value)
    block, found = plan.module.block(guard), match.assignment(statement)
    before = [ast.unparse(item) for item in block[: block.index(guard)][-1:]]
    return found is not None and _is_length(forward, found[1]) and before == [f"{ast.unparse(found[0])} = 0"]


RULE = Rule(
    "tuple-cache",
    "turn attention's torch.cat into update(), and write evictions back",
    attention.TRIGGERS,
    run,
    joint=True,
)
