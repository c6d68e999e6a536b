"""Write kvcompat/imports/removed.txt by comparing the last patch of every supported release.

    python scripts/removed_names.py FOLDER

The wheels are downloaded to FOLDER unless they are there already. They are parsed, never imported.
"""

import ast
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kvcompat.imports.table import PATH
from kvcompat.release import NEWEST, OLDEST, Release, spell

LAST_OF_4 = 57
FAMILIES = (
    "auto|bart|bert|blip|blip_2|bloom|clip|codegen|cohere|falcon|gemma|gemma2|gemma3|gpt2|gpt_bigcode|gpt_neo|gpt_neox|"
    "gptj|llama|llava|llava_next|mbart|mistral|mixtral|mpt|olmo|opt|phi|phi3|qwen2|qwen2_5_vl|qwen2_moe|qwen2_vl|qwen3|"
    "qwen3_moe|roberta|siglip|stablelm|starcoder2|t5|vit|whisper|xlm_roberta"
)
TRACKED = re.compile(
    rf"transformers/((generation/|utils/|integrations/|onnx/)?\w+"
    rf"|models/({FAMILIES})/(__init__|(modeling|configuration|tokenization)_\w+))\.py"
)
UNTRACKED = re.compile(r"dummy_|_pb2|testing_utils|convert_(?!slow)|(models|generation)/.*(?<![a-z])(tf|flax)_")
# Names from any other package were there only if it happened to be installed.
ALWAYS_THERE = {
    "transformers",
    "accelerate",
    "torch",
    "numpy",
    "packaging",
    "huggingface_hub",
    "safetensors",
    "tokenizers",
}
LLAMA = "models.llama.modeling_llama"


class Binding(NamedTuple):
    """How a module got a name. `source` is None for a definition, and "" for a plain `import`."""

    source: str | None
    detail: str  # the name in `source`, or the definition's code


Modules = dict[str, dict[str, Binding]]


def releases() -> list[Release]:
    return [(4, minor) for minor in range(OLDEST[1], LAST_OF_4 + 1)] + [(5, minor) for minor in range(NEWEST[1] + 1)]


def wheel(release: Release, folder: Path) -> Path:
    pattern = f"transformers-{spell(release)}.*.whl"
    if not any(folder.glob(pattern)):
        download = "download", "--quiet", "--no-deps", "--dest", str(folder), f"transformers=={spell(release)}.*"
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return next(folder.glob(pattern))


def bindings(body: list[ast.stmt], package: list[str], is_package: bool) -> dict[str, Binding]:
    """A module's names. A package is lazy, and lists them under TYPE_CHECKING."""
    found = {}
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            if is_package or not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
                found |= bindings(node.body, package, is_package)
            found = bindings(node.orelse, package, is_package) | found
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = Binding("", alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join([*base, *filter(None, [node.module])])
            for alias in node.names:
                found[f"*{source}" if alias.name == "*" else alias.asname or alias.name] = Binding(source, alias.name)
        elif isinstance(node, ast.FunctionDef):
            code = node.body[bool(ast.get_docstring(node)) :]
            found[node.name] = Binding(None, "def " + "".join(map(ast.dump, code)) if len(code) < 12 else "def")
        elif isinstance(node, ast.ClassDef):
            found[node.name] = Binding(None, "class")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            value = repr(node.value.value) if isinstance(node.value, ast.Constant) else ""
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    found[target.id] = Binding(None, f"={value}" if re.fullmatch(r"[\w'./-]{1,60}", value) else "value")
    return found


def read(path: Path) -> Modules:
    modules = {}
    with zipfile.ZipFile(path) as archive:
        for file in archive.namelist():
            if TRACKED.fullmatch(file) and not UNTRACKED.search(file):
                *package, stem = file.removesuffix(".py").split("/")
                name = ".".join(package if stem == "__init__" else [*package, stem])
                modules[name] = bindings(ast.parse(archive.read(file)).body, package, stem == "__init__")
    for names in modules.values():
        for star in [names.pop(name).source for name in list(names) if name.startswith("*")]:
            for source in (source for source in modules if f"{source}.".startswith(f"{star}.")):
                defined = (name for name, binding in modules[source].items() if binding.source is None)
                names |= {name: Binding(source, name) for name in defined if name[0] != "_" and name not in names}
    return modules


def family_of(binding: Binding) -> str | None:
    found = re.match(r"transformers\.models\.(?:deprecated\.)?(\w+)", binding.source or "")
    return found and found[1]


def carry_on(before: Modules, after: Modules, path: Path) -> None:
    """Later roots no longer list each model's classes, which last as long as their folder and their framework."""
    with zipfile.ZipFile(path) as archive:
        folders = {Path(file).parent.name for file in archive.namelist()}
    unlisted = folders - set(map(family_of, after["transformers"].values()))
    has_other_frameworks = "transformers.modeling_tf_utils" in after
    for name, binding in before["transformers"].items():
        is_other = re.match(r"TF[A-Z_]|Flax|FLAX_", name)
        if (family_of(binding) in folders and has_other_frameworks) if is_other else family_of(binding) in unlisted:
            after["transformers"].setdefault(name, binding)


def origin(modules: Modules, module: str, name: str) -> tuple[str, str]:
    """Where a name was defined, and what it is called there."""
    seen = set()
    while (binding := modules.get(module, {}).get(name)) and binding.source is not None and binding not in seen:
        seen.add(binding)
        module, name = binding.source, binding.detail
    return module, name


def entry(history: list[Modules], last: int, module: str, name: str) -> tuple[str, str] | None:
    """The modules in which to look for a removed name, and the name as the table spells it."""
    modules = history[last]
    home, called = origin(modules, module, name)
    package = (home or called).partition(".")[0]
    if package not in ALWAYS_THERE | sys.stdlib_module_names or package == "__future__":
        return None
    if home not in modules:
        if module == "transformers" and home.startswith(("transformers.models.", "transformers.utils.dummy")):
            return "-", name
        if re.search(r"[._](tf|flax)_", home) and module.startswith("transformers.models"):
            return None
        return home or "import", name if called == name else f"{name}={called}"
    binding = modules[home].get(called)
    if binding and binding.detail.startswith("=") and called.isupper():
        return "=", name + binding.detail
    homes = [home]
    if binding and called != "logger":
        if binding.detail.startswith("def ") and modules[f"transformers.{LLAMA}"].get(called) == binding:
            homes.append(f"transformers.{LLAMA}")  # a copy of Llama's, which may have been restored
        family = ".".join(home.split(".")[:3]) + "."
        for later in history[last + 1 :]:
            defining = (other for other, names in later.items() if called in names and names[called].source is None)
            homes += [other for other in defining if ".models." not in other or other.startswith(family)]
    homes = [other for other in dict.fromkeys(homes) if other != module]
    return ",".join(homes) or "-", name if called == name else f"{name}={called}"


def table(history: list[Modules]) -> str:
    lines = [f"# Written by scripts/{Path(__file__).name}; table.py describes the format."]
    spelled = [spell(release) for release in releases()]
    for module in sorted(set().union(*history)):
        rows, gone = defaultdict(list), []
        for last, (before, after) in enumerate(pairwise(history)):
            if module in before and module not in after:
                gone.append(spelled[last])
            for name in sorted(before.get(module, {}).keys() - after.get(module, {}).keys()):
                if not name.startswith("__") and (found := entry(history, last, module, name)):
                    rows[spelled[last], found[0].replace("transformers.", ".")].append(found[1])
        had_all = ["__all__" in modules[module] for modules in history if module in modules]
        if rows or (had_all[-1] and not had_all[0]):
            lines.append(" ".join([f"[{module}]", *gone[-1:]]))
            if any(had_all) and not had_all[0]:
                lines.append("*")
            lines += [" ".join([*key, *names]) for key, names in rows.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    wheels = [wheel(release, Path(sys.argv[1])) for release in releases()]
    history = [read(path) for path in wheels]
    for pair, path in zip(pairwise(history), wheels[1:], strict=True):
        carry_on(*pair, path)
    PATH.write_text(table(history), encoding="utf-8")
