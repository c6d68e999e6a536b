"""Write kvcompat/history/removed.txt by comparing the last patch of every supported release.

    python scripts/removed_names.py FOLDER ENVIRONMENT...

The wheels are downloaded to FOLDER unless they are there already, and are parsed. Parsing misses the aliases that a
release makes as it is imported, so the table is then tried in each virtual environment, such as .tox/hf*.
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

from wheels import releases, wheel

from kvcompat.history import families
from kvcompat.history.names import PATH
from kvcompat.history.releases import spell

# Every decoder family, and the other models that old code most often builds on.
OTHERS = "auto bart bert blip blip_2 clip llava llava_next mbart roberta rwkv siglip t5 vit whisper xlm_roberta"
FAMILIES = "|".join([*families.sections(), *OTHERS.split()])
TRACKED = re.compile(
    rf"transformers/((generation/|utils/|integrations/|onnx/)?\w+|models/deprecated/_archive_maps"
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
ALL = re.compile(r"^__all__ = \[([^]]*)\]", re.MULTILINE)
LLAMA = "models.llama.modeling_llama"


class Binding(NamedTuple):
    """How a module got a name. `source` is None for a definition, and "" for a plain `import`."""

    source: str | None
    detail: str  # the name in `source`, or the definition's code


Modules = dict[str, dict[str, Binding]]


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
    stars = [binding.source for name, binding in modules["transformers"].items() if name.startswith("*")]
    for names in modules.values():
        for star in [names.pop(name).source for name in list(names) if name.startswith("*")]:
            for source in (source for source in modules if f"{source}.".startswith(f"{star}.")):
                defined = (name for name, binding in modules[source].items() if binding.source is None)
                names |= {name: Binding(source, name) for name in defined if name[0] != "_" and name not in names}
    modules["transformers"] = exported(path, stars) | modules["transformers"]
    return modules


def exported(path: Path, packages: list[str]) -> dict[str, Binding]:
    """What the root gets from `import *` of these packages: the `__all__` of each of their files."""
    found = {}
    with zipfile.ZipFile(path) as archive:
        for file in archive.namelist():
            module = file.removesuffix(".py").replace("/", ".")
            is_starred = any(f"{module}.".startswith(f"{package}.") for package in packages)
            if is_starred and file.endswith(".py") and (listed := ALL.search(archive.read(file).decode())):
                found |= {name: Binding(module, name) for name in re.findall(r'"(\w+)"', listed[1])}
    return found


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


def is_worth_dating(history: list[Modules], release: int, module: str, name: str) -> bool:
    """Of the names that a release adds: one that comes back, or transformers' own in a module that is not new."""
    had_module = any(module in modules for modules in history[:release])
    is_back = any(name in modules.get(module, ()) for modules in history[:release])
    is_own = origin(history[release], module, name)[0].startswith("transformers")
    return is_back or (had_module and is_own and not name.startswith("__"))


def table(history: list[Modules]) -> str:
    lines = [f"# Written by scripts/{Path(__file__).name}; names.py describes the format."]
    spelled = [spell(release) for release in releases()]
    for module in sorted(set().union(*history)):
        rows, gone = defaultdict(list), []
        for last, (before, after) in enumerate(pairwise(history)):
            if module in before and module not in after:
                gone.append(spelled[last])
            for name in sorted(before.get(module, {}).keys() - after.get(module, {}).keys()):
                if not name.startswith("__") and (found := entry(history, last, module, name)):
                    rows[spelled[last], found[0].replace("transformers.", ".")].append(found[1])
            if module in after:
                new = after[module].keys() - before.get(module, {}).keys()
                if arrivals := sorted(name for name in new if is_worth_dating(history, last + 1, module, name)):
                    rows[spelled[last + 1], "+"] = arrivals
        had_all = ["__all__" in modules[module] for modules in history if module in modules]
        first = next(index for index, modules in enumerate(history) if module in modules)
        if rows or first or (had_all[-1] and not had_all[0]):
            lines.append(" ".join([f"[{module}]", *(gone[-1:] if module not in history[-1] else ())]))
            lines += [f"{spelled[first]} +"] * bool(first)
            if any(had_all) and not had_all[0]:
                lines.append("*")
            lines += [" ".join([*key, *names]) for key, names in rows.items()]
    return "\n".join(lines) + "\n"


PROBE = """
import importlib, transformers
from kvcompat.history.names import lifetimes, sections
from kvcompat.history.releases import parse

for module in sections():
    for name, (first, last) in lifetimes(module).items():
        if not first <= parse(transformers.__version__) <= last:
            try:
                getattr(importlib.import_module(module), "__name__" if name == "." else name)
            except Exception:
                continue
            print("\\nserved", module, name)
"""


def with_aliases(text: str, environments: list[str]) -> str:
    served = defaultdict(set)
    for environment in environments:
        command = Path(environment, "bin", "python"), "-c", PROBE
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for module, name in re.findall(r"^served (\S+) (\S+)$", output, re.MULTILINE):
            served[module].add(name)
    for module, names in served.items():
        text = re.sub(rf"(?m)^\[{re.escape(module)}\].*", rf"\g<0>\n~ {' '.join(sorted(names))}", text)
    return text


if __name__ == "__main__":
    parsed = table([read(wheel(release, Path(sys.argv[1]))) for release in releases()])
    PATH.write_text(parsed, encoding="utf-8")
    PATH.write_text(with_aliases(parsed, sys.argv[2:]), encoding="utf-8")
