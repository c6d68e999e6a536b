"""Write kvcompat/history/defaults.txt, by comparing the source of each release with the one before.

python scripts/defaults.py FOLDER_FOR_WHEELS
"""

import ast
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from wheels import releases, wheel

from kvcompat.history.defaults import ABSENT, TABLE
from kvcompat.history.releases import spell

GENERATE, TOKENIZER = "generation/utils.py", "tokenization_utils_base.py"


class Source:
    def __init__(self, archive: ZipFile) -> None:
        self.archive, self.names = archive, set(archive.namelist())
        self.tree = cache(lambda file: ast.parse(self.text(file)))

    def text(self, file: str) -> str:
        return self.archive.read(path).decode() if (path := f"transformers/{file}") in self.names else ""

    def says(self, file: str, pattern: str) -> bool:
        return re.search(pattern, self.text(file)) is not None

    def function(self, file: str, path: str) -> Any:
        """`path` is a pattern for its name, after one for its class."""
        node: Any = self.tree(file)
        for name in path.split("."):
            found = [it for it in getattr(node, "body", ()) if re.fullmatch(name, getattr(it, "name", ""))]
            node = found[-1] if found else None
        return node

    def defaults(self, file: str, path: str) -> dict[str, Any]:
        """Of a function's parameters, and of the keywords that it takes out of `kwargs`."""
        if (function := self.function(file, path)) is None:
            return {}
        args = function.args
        pairs = [*zip(reversed(args.args), reversed(args.defaults), strict=False)]
        nodes = {arg.arg: it for arg, it in (*pairs, *zip(args.kwonlyargs, args.kw_defaults, strict=True))}
        for call in ast.walk(function):
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "kwargs.pop" and len(call.args) == 2:
                nodes.setdefault(getattr(call.args[0], "value", "_"), call.args[1])
        found = {}
        for name, node in nodes.items():
            with suppress(ValueError):
                found[name] = ast.literal_eval(node)
        return found


def generation_settings(source: Source) -> dict[str, Any]:
    found = source.defaults("generation/configuration_utils.py", "GenerationConfig.__init__")
    return {name: value for name, value in found.items() if name[0] != "_"}


def config_settings(source: Source) -> dict[str, Any]:
    """The generation settings that a model's config had too."""
    file = "configuration_utils.py"
    if listing := source.function(file, r"Pre[Tt]rainedConfig._get_(global_)?generation_defaults"):
        return ast.literal_eval(listing.body[-1].value)
    found = source.defaults(file, r"Pre[Tt]rainedConfig.__init__")
    unlisted = "pad_token_id", "start_token_id", "output_attentions", "output_hidden_states", "use_cache", "version"
    names = generation_settings(source).keys() & found.keys() - {"bos_token_id", "eos_token_id"}
    return {name: found[name] for name in names if not name.endswith(unlisted)}


def model_config_wins(source: Source) -> str:
    """When a generation config that was made from a model's config is made again."""
    if not source.says(GENERATE, r"new_generation_config = GenerationConfig.from_model_config"):
        return "never"
    if source.says(GENERATE, r"config._(has|get)_non_default_generation_parameters"):
        return "if it has settings"
    return "if unedited" if source.says(GENERATE, "_original_object_hash") else "always"


def checkpoint_fills(source: Source) -> str:
    """Which gaps in the caller's generation config are filled from the model's."""
    if source.says(GENERATE, "defaults_only=True"):
        return "unset"
    return "defaults" if source.says(GENERATE, "use_model_defaults") else "tokens"


def pipeline_dtype(source: Source) -> Any:
    found = source.defaults("pipelines/__init__.py", "pipeline")
    return found.get("dtype", found.get("torch_dtype"))


def clean_up(source: Source) -> bool:
    return source.defaults(TOKENIZER, "PreTrainedTokenizerBase.__init__")["clean_up_tokenization_spaces"]


def chat_gives_dict(source: Source) -> bool:
    return source.defaults(TOKENIZER, "PreTrainedTokenizerBase.apply_chat_template").get("return_dict", False)


def pipeline_adds_tokens(source: Source) -> bool:
    found = source.defaults("pipelines/text_generation.py", "TextGenerationPipeline.preprocess")
    return found["add_special_tokens"] is not False


def samples_from_all(source: Source) -> bool:
    """Sampled beams had a loop of their own, which began with every beam."""
    return source.says(GENERATE, r"(?s)def _?beam_sample\(((?!\n    def ).)*multinomial")


QUESTIONS: dict[str, Callable[[Source], Any]] = {
    "generate.model_config_wins": model_config_wins,
    "generate.checkpoint_fills": checkpoint_fills,
    "generate.default_length_is_new": lambda it: it.says(GENERATE, r"max_length = generation_config.max_length \+ "),
    "generate.length_counts_embeddings": lambda it: (
        it.says(GENERATE, r"max_length -= inputs_tensor.shape") and not it.says(GENERATE, "input_ids_length != 0")
    ),
    "generate.penalties_skip_padding": lambda it: it.says(GENERATE, "padding_lengths"),
    "beams.sorts_samples": lambda it: (
        it.says(GENERATE, r"topk_log_probs.sort\(") or not it.says(GENERATE, "_gather_beams")
    ),
    "beams.stops_each_row": lambda it: (
        it.says(GENERATE, "_check_early_stop_heuristic") or not it.says(GENERATE, "_gather_beams")
    ),
    "beams.scorer": lambda it: it.says(GENERATE, r"BeamSearchScorer\(") and not it.says(GENERATE, "_gather_beams"),
    "beams.length_counts_prompt": lambda it: not it.says(GENERATE, "decoder_prompt_len"),
    "beams.warps_totals": lambda it: it.says(GENERATE, r"scores \+= \(logits_warper\("),
    "beams.samples_from_all": samples_from_all,
    "contrastive.sees_padding": lambda it: (
        it.says(GENERATE, "def _ranking_fast") and not it.says(GENERATE, "cosine_matrix_mask")
    ),
    "criteria.answer_per_row": lambda it: it.says("generation/stopping_criteria.py", r"-> torch.BoolTensor"),
    "pipeline.dtype": pipeline_dtype,
    "pipeline.has_own_settings": lambda it: it.says("pipelines/base.py", "_default_generation_config"),
    "pipeline.reads_task_settings": lambda it: it.says("pipelines/base.py", "task_specific_params"),
    "pipeline.adds_special_tokens": pipeline_adds_tokens,
    "tokenizer.cleans_up": clean_up,
    "tokenizer.cleans_up_bpe": lambda it: not it.says(TOKENIZER, "clean_up_tokenization_spaces_for_bpe"),
    "tokenizer.follows_its_file": lambda it: not it.text("tokenization_utils_tokenizers.py"),
    "tokenizer.chat_gives_dict": chat_gives_dict,
    "weights.ties_unequal": lambda it: not it.says("modeling_utils.py", "source_is_there and target_is_there"),
    "weights.loads_into_tie": lambda it: (
        not it.says("modeling_utils.py", "assign_to_params_buffers|assign=True|core_model")
    ),
    "masks.packs_sequences": lambda it: it.says("masking_utils.py", "find_packed_sequence_indices"),
    "masks.window_counts_query": lambda it: not it.says("modeling_attn_mask_utils.py", r"- sliding_window - 1"),
}


def answers(source: Source) -> dict[str, Any]:
    found = {name: ask(source) for name, ask in QUESTIONS.items()}
    found |= {f"generation_config.{name}": value for name, value in generation_settings(source).items()}
    return found | {f"config.{name}": value for name, value in config_settings(source).items()}


def main(folder: Path) -> None:
    changes: dict[str, list[str]] = {}
    previous: dict[str, str] = {}
    for release in releases():
        with ZipFile(wheel(release, folder)) as archive:
            now = {name: repr(value) for name, value in answers(Source(archive)).items()}
        for name in now.keys() | previous.keys():
            if now.get(name) != previous.get(name):
                changes.setdefault(name, []).append(f"{spell(release)} {now.get(name, ABSENT)}")
        previous = now
    rows = ("\t".join((name, *changes[name])) for name in sorted(changes))
    header = f"# By scripts/defaults.py. Each value stands from its release until the next. {ABSENT} means none."
    TABLE.write_text("\n".join((header, *rows, "")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
