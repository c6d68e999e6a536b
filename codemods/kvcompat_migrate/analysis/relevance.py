"""Whether a file's cache is transformers' at all. Other libraries use the same words."""

import ast
import re
import sys
from pathlib import Path

from kvcompat_migrate.analysis.project import Definition, Module, Project
from kvcompat_migrate.syntax import match

IMPORTS_TRANSFORMERS = r"^[ \t]*(?:from|import)[ \t]+(?:[\w., ]*, *)?transformers\b"
CACHE_KEYWORDS = ("past_key_value", "past_key_values", "layer_past")
_ATTENTION_WORDS = ("past_key_value:", "past_key_value=", "past_key_value,", "layer_past", "Attention)")
# A file that belongs in transformers' own models/ folder goes with the release that it is copied into.
_INSIDE_TRANSFORMERS = re.compile(r"^from \.{3,}(?:(?:cache|configuration|masking)_utils|modeling_\w+) import", re.M)
_OTHER_FRAMEWORKS = {
    *("flax", "jax", "keras", "mindspore", "mindnlp", "mlx", "oneflow", "onnxruntime", "openvino"),
    *("paddle", "paddlenlp", "tensorflow", "tensorrt_llm", "tinygrad", "vllm"),
}


def is_about_transformers(module: Module) -> bool:
    packages = {origin.partition(".")[0] for origin in module.imports.values()}
    if _INSIDE_TRANSFORMERS.search(module.text):
        return False
    if packages & _OTHER_FRAMEWORKS and not {"torch", "transformers"} <= packages:
        return False
    if has_own_layers(module) and not _builds_on_transformers(module):
        return False
    if packages & {"transformers", "kvcompat"}:
        return True
    return _speaks_like_transformers(module, packages) or module.project.mentions(module, IMPORTS_TRANSFORMERS)


def _speaks_like_transformers(module: Module, packages: set[str]) -> bool:
    """Code that handles `past_key_values`, which is transformers' word, for a model that is defined nowhere near."""
    reads = (node for node in module.nodes(ast.Attribute) if node.attr == "past_key_values" and match.is_read(node))
    reads_output = any(match.dotted(node.value) != "self" for node in reads)
    takes_cache = any("past_key_values" in scope.parameters for scope in module.scopes.values())
    knows_no_other = packages <= {"torch", "numpy", *sys.stdlib_module_names}
    return (reads_output or (takes_cache and knows_no_other)) and not module.project.mentions(module, r"[(.]Module\):")


def _builds_on_transformers(module: Module) -> bool:
    model_code = ("transformers.models.", "transformers.cache_utils.")
    if any(origin.startswith(model_code) or origin.endswith("Cache") for origin in module.imports.values()):
        return any(origin.startswith("transformers") for origin in module.imports.values())
    return any(Definition(module, owner).stock_bases() for owner in module.nodes(ast.ClassDef))


def layer_calls(module: Module) -> list[ast.Call]:
    """Calls that hand one layer's cache, under an old keyword, to something that is not a plain function."""

    def find() -> list[ast.Call]:
        found = (call for call in module.nodes(ast.Call) if match.keyword(call, "past_key_value", "layer_past"))
        return [call for call in found if not match.calls(call, "dict") and not _is_function(module, call.func)]

    return module.memo(layer_calls, find)


def _is_function(module: Module, node: ast.expr) -> bool:
    found = module.definition(node)
    return found is not None and isinstance(found.node, match.Function) and found.node.name != "forward"


def has_own_layers(module: Module) -> bool:
    """Whether the file builds the attention modules that it calls, and so sets their convention itself."""
    return module.memo(has_own_layers, lambda: any(_owns_attention(module, c) for c in module.nodes(ast.ClassDef)))


def _owns_attention(module: Module, owner: ast.ClassDef) -> bool:
    methods = match.methods(owner)
    if "forward" not in methods or "__init__" not in methods:
        return False
    attributes = module.scopes[methods["__init__"]].nodes(ast.Attribute)
    built = {match.dotted(node) for node in attributes if not match.is_read(node)}
    return any(
        match.dotted(call.func) in built and _passes_cache(call) and "att" in match.called(call).lower()
        for call in module.scopes[methods["forward"]].nodes(ast.Call)
    )


def _passes_cache(call: ast.Call) -> bool:
    names = (*CACHE_KEYWORDS, "cache")
    return bool(match.keyword(call, *names)) or any(match.last_name(value) in names for value in call.args)


def has_own_model(module: Module) -> bool:
    """Whether the file is a whole modeling file, whose layers transformers never calls."""
    models = (Definition(module, owner).derives_from("PreTrainedModel") for owner in module.nodes(ast.ClassDef))
    return has_own_layers(module) and module.memo(has_own_model, lambda: any(models))


def has_tuple_model(module: Module) -> bool:
    """A whole modeling file from before `Cache`: its callers must go on passing tuples."""
    uses_cache = any(origin.startswith("transformers") and "Cache" in origin for origin in module.imports.values())
    return has_own_layers(module) and not uses_cache and (has_own_model(module) or not _builds_on_transformers(module))


def imported_tuple_model(module: Module) -> Path | None:
    """The file of a model with a tuple cache of its own that this one imports, directly or not."""
    project = module.project

    def is_tuple_model(path: Path) -> bool:
        text = project.text(path)
        is_candidate = "past_key_value" in text and "def forward" in text and "cache_utils" not in text
        other = project.load(path) if is_candidate and not is_transformers_itself(path) else None
        return other is not None and has_tuple_model(other)

    def find() -> dict[Path, Path]:
        return project.graph.dependants(filter(is_tuple_model, project.graph.groups.get(module.path, ())))

    return project.memo((imported_tuple_model, id(project.graph.groups.get(module.path))), find).get(module.path)


def imports_attention(project: Project, path: Path) -> bool:
    """Whether a file may import an attention class, or a subclass of one, judging by words alone."""

    def defines(other: Path) -> bool:
        text = project.text(other)
        return "class " in text and any(word in text for word in _ATTENTION_WORDS)

    def find() -> dict[Path, Path]:
        return project.graph.dependants(filter(defines, project.neighbours))

    return path in project.memo(imports_attention, find)


def is_transformers_itself(path: Path) -> bool:
    """A copy of the library, which research repositories often carry, is not code to migrate."""
    return any(folder.name == "transformers" and (folder / "modeling_utils.py").exists() for folder in path.parents)
