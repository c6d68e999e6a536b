"""Copy the installed transformers into the folder given, and make there the removals that it has announced.

With that folder first on the path, the copy stands for the releases to come. It keeps its version number.
"""

import ast
import importlib.util
import re
import shutil
import sys
from pathlib import Path

ALIAS = re.compile(r'^ *@deprecate_kwarg\("(past_key_values|cache_params)".*\n', re.MULTILINE)
MODULES = ["modeling_attn_mask_utils.py"]
DEFINITIONS = {
    "configuration_utils.py": {"layer_type_validation", "rope_scaling", "torch_dtype", "use_return_dict"},
    "modeling_rope_utils.py": {"rope_config_validation"},
    "modeling_utils.py": {
        "gradient_checkpointing_disable",
        "gradient_checkpointing_enable",
        "is_gradient_checkpointing",
    },
    "utils/generic.py": {
        *("_BCCacheNameMeta", "_rename_kwargs_for_bc", "_replace_old_cache_name"),
        *("cache_params", "past_key_values"),
    },
}
#: What else refers to those.
EDITS = {
    "cache_utils.py": {r"\nSlidingWindowCache = StaticCache": ""},
    "modeling_utils.py": {r'self\._is_overridden\("gradient_checkpointing_\w+"\)': "False"},
    "utils/generic.py": {r", metaclass=_BCCacheNameMeta": "", r"self\._replace_old_cache_name\((\w+)\)": r"\1"},
}


def without(source: str, names: set[str]) -> str:
    found = [
        it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.FunctionDef | ast.ClassDef) and it.name in names
    ]
    if missing := names - {node.name for node in found}:
        sys.exit(f"This release has already removed {sorted(missing)}.")
    spans = (range((node.decorator_list or [node])[0].lineno, node.end_lineno + 1) for node in found)
    dropped = set().union(*spans)
    return "\n".join(line for number, line in enumerate(source.split("\n"), 1) if number not in dropped)


def main(copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    installed = Path(importlib.util.find_spec("transformers").origin).parent
    shutil.copytree(installed, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for name in MODULES:
        (copy / name).unlink()
    for path in copy.rglob("*.py"):
        name, source = path.relative_to(copy).as_posix(), path.read_text(encoding="utf-8")
        changed = ALIAS.sub("", source)
        if name in DEFINITIONS:
            changed = without(changed, DEFINITIONS[name])
        for pattern, replacement in EDITS.get(name, {}).items():
            changed, count = re.subn(pattern, replacement, changed)
            if not count:
                sys.exit(f"{name} no longer has {pattern}.")
        if changed != source:
            path.write_text(changed, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1], "transformers"))
