"""Rewrite a module's comments, variable names and line breaks, and nothing that Python runs."""

import ast
import io
import tokenize

#: Words that would date a module, or pick a convention, if they counted wherever they stand.
BAIT = (
    *("cache", "past_key_values", "past_key_value", "cache_position", "rope_parameters", "key_cache", "layers"),
    *(
        "position_embeddings",
        "next_sequence_length",
        "get_usable_length",
        "DynamicCache",
        "attention_mask",
        "is_causal",
    ),
)
_COMMENTS = "from transformers import DynamicLayer", "model(input_ids=x, cache=c)", "c.key_cache[0]", *BAIT


def disguised(source, random):
    tree = ast.parse(source)
    for node in tree.body:
        for function in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(function, ast.FunctionDef):
                _rename(function, random)
    return _respaced(ast.unparse(tree) + "\n", random)


def _rename(function, random):
    """Parameters keep their names, which callers can see."""
    nodes = list(ast.walk(function))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    fixed = {node.arg for node in nodes if isinstance(node, ast.arg)}
    fixed |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    variables = sorted({node.id for node in names if isinstance(node.ctx, ast.Store)} - fixed)
    taken = fixed | {node.id for node in names}
    free = [*(name for name in BAIT if name not in taken), *(f"v{index}" for index in range(len(variables)))]
    renamed = dict(zip(variables, random.sample(free, len(variables)), strict=True))
    for node in names:
        node.id = renamed.get(node.id, node.id)


def _respaced(source, random):
    lines = source.splitlines(keepends=True)
    depth, breaks = 0, []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.OP:
            depth += (token.string in "([{") - (token.string in ")]}")
            if token.string in "(,.=[" and random.random() < 0.3:
                breaks.append((token.end, f"  # {random.choice(_COMMENTS)}\n" if depth else " \\\n"))
        elif token.type == tokenize.NEWLINE:
            breaks.append((token.start, f"  # {random.choice(_COMMENTS)}"))
    for (row, column), text in reversed(breaks):
        lines[row - 1] = lines[row - 1][:column] + text + lines[row - 1][column:]
    return "".join(lines)
