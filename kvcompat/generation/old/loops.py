"""`greedy_search` and `sample`: calling them, and having `generate` call one's own."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from kvcompat.caches.forms import reported_length
from kvcompat.dating.functions import Method, named, names_in, parameters_of
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.generation.request import Request
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.cache import DynamicCache, given_cache, without_cache
from kvcompat.legacy.attributes import revive
from kvcompat.legacy.beams import listed
from kvcompat.patching import assigned, journal

# These loops applied only what they were handed, whatever the model's generation config says.
_NEUTRAL = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "renormalize_logits": False,
} | dict.fromkeys(
    (
        *("min_p", "penalty_alpha", "min_new_tokens", "max_new_tokens", "bad_words_ids", "sequence_bias"),
        *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    )
)
_REPORTING = ("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate")
_PARAMETERS = ("max_length", "pad_token_id", "eos_token_id", *_REPORTING, "synced_gpus", "streamer")
_MADE_BY_LATER_HOSTS = ("position_ids", "cache_position", "logits_to_keep", "num_logits_to_keep")
_NO_LIMIT = 1 << 30

#: The host's loops as we have wrapped them, which the user's code may overwrite.
_stock: dict[str, Method] = {}
# Set while a stock loop runs, which an override may have called.
_is_stock = ContextVar("is_stock_loop", default=False)


def install() -> None:
    revive(GenerationMixin, "greedy_search", greedy_search)
    revive(GenerationMixin, "sample", sample)
    for name, old_names in host.LOOPS.items():
        if not users_method(GenerationMixin, name):
            journal.wrap(GenerationMixin, name, partial(_deferring, old_names))
            journal.set_item(_stock, name, vars(GenerationMixin)[name])


def reclaim(model: Any) -> None:
    """A `sample` that old code has also put in as `_sample` would get the host's arguments, and greedy calls too."""
    own = users_method(type(model), "_sample")
    if own is None or not capabilities.has_merged_loops or "logits_warper" not in parameters_of(own):
        return
    if "generation_config" in parameters_of(own):
        return
    if "_sample" not in _stock:
        raise CompatError(f"{own.__qualname__} has replaced generate's own loop. Call kvcompat.install() before that.")
    owner = next(cls for cls in type(model).__mro__ if "_sample" in vars(cls))
    if not users_method(model, "sample"):
        journal.set(owner, "sample", own)
    journal.set(owner, "_sample", _stock["_sample"])


def are_replaced(model: Any) -> bool:
    return any(_takes_criteria(model, name) for name in ("greedy_search", "sample"))


def _takes_criteria(model: Any, name: str) -> bool:
    """Models of other kinds have a `sample` too."""
    function = users_method(model, name)
    return function is not None and ("stopping_criteria" in parameters_of(function) or name in names_in(function))


def is_users(request: Request) -> bool:
    """Whether this call of `generate` is to run the user's loop."""
    name = "sample" if request.setting("do_sample") else "greedy_search"
    is_replaced = _takes_criteria(request.model, name) or _takes_criteria(request.model, "_sample")
    return is_replaced and request.beams == 1 and not _is_stock.get()


def greedy_search(
    self: Any, input_ids: Any, logits_processor: Any = None, stopping_criteria: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return _through_generate(self, input_ids, [*(logits_processor or ())], stopping_criteria, False, args, kwargs)


def sample(
    self: Any,
    input_ids: Any,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    logits_warper: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    processors = [*(logits_processor or ()), *(logits_warper or ())]
    return _through_generate(self, input_ids, processors, stopping_criteria, True, args, kwargs)


def _through_generate(
    model: Any, ids: Any, processors: list[Any], criteria: Any, samples: bool, args: Any, kwargs: dict[str, Any]
) -> Any:
    kwargs = {name: it for name, it in named(_PARAMETERS, args, kwargs).items() if it is not None}
    criteria, streamer = StoppingCriteriaList(criteria or ()), kwargs.pop("streamer", None)
    neutral = {name: value for name, value in _NEUTRAL.items() if hasattr(model.generation_config, name)}
    settings = {**neutral, "do_sample": samples, "max_length": criteria.max_length or _NO_LIMIT, **kwargs}
    settings["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"] = ids
    with assigned(_is_stock, True):
        return GenerationMixin.generate(
            model,
            # Inside lists of their own, where the host does not take them for doubles of its defaults.
            logits_processor=LogitsProcessorList([_Chain(LogitsProcessorList(processors))]),
            stopping_criteria=StoppingCriteriaList([_Chain(criteria)] if criteria else []),
            streamer=streamer and _WithoutPrompt(streamer),
            **settings,
        )


class _Chain:
    def __init__(self, members: Any) -> None:
        self.members = members

    def __call__(self, input_ids: torch.Tensor, scores: Any) -> Any:
        return self.members(input_ids, scores)


class _WithoutPrompt:
    """`generate` streams the prompt, which the loops did not."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.end, self.has_begun = streamer, streamer.end, False

    def put(self, tokens: torch.Tensor) -> None:
        if self.has_begun:
            self.streamer.put(tokens)
        self.has_begun = True


def _deferring(old_names: tuple[str, ...], original: Method) -> Method:
    def loop(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config")
        is_greedy = config is not None and not config.do_sample
        name = old_names[0] if is_greedy or len(old_names) == 1 else old_names[1]
        if _is_stock.get() or not (users_method(self, name) if "beam" in name else _takes_criteria(self, name)):
            return original(self, input_ids, *args, **kwargs)
        with assigned(_is_stock, True):
            return getattr(self, name)(input_ids, *args, **as_it_was_called(input_ids, kwargs))

    return loop


def as_it_was_called(input_ids: torch.Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    if "generation_config" not in kwargs:  # 4.39 and 4.40 had only renamed them
        ends = [it.eos_token_id for it in kwargs["stopping_criteria"] if hasattr(it, "eos_token_id")]
        kwargs = {name: value for name, value in kwargs.items() if name != "output_logits"}
        return {"eos_token_id": ends[0].tolist() if ends else None, **kwargs}
    cache = given_cache(kwargs)
    kwargs = {name: value for name, value in without_cache(kwargs).items() if name not in _MADE_BY_LATER_HOSTS}
    if "attention_mask" in kwargs and kwargs["attention_mask"] is None:
        embeddings = kwargs.get("inputs_embeds")
        kwargs["attention_mask"] = input_ids.new_ones((input_ids if embeddings is None else embeddings).shape[:2])
    config = kwargs.pop("generation_config")
    processors, warpers = apart(kwargs.pop("logits_processor"), kwargs.pop("logits_warper", None))
    criteria = _AllRows(it for it in kwargs.pop("stopping_criteria") if not hasattr(it, "eos_token_id"))
    pad = config.pad_token_id
    if pad is None and config.eos_token_id is not None:
        pad = listed(config.eos_token_id)[0]
    return {
        **kwargs,
        **{name: getattr(config, name) for name in (*_REPORTING, "eos_token_id")},
        **({"logits_warper": warpers} if config.do_sample else {}),
        **({} if type(cache) is DynamicCache and not reported_length(cache) else {"past_key_values": cache}),
        "logits_processor": processors,
        "stopping_criteria": criteria,
        "pad_token_id": pad,
    }


def apart(processors: Any, warpers: Any) -> tuple[Any, Any]:
    """The two lists that later releases have joined. Only sampling applied the second."""
    warpers = LogitsProcessorList([*(warpers or ()), *(it for it in processors if "Warper" in type(it).__name__)])
    return LogitsProcessorList(it for it in processors if it not in warpers), warpers


class _AllRows(StoppingCriteriaList):
    """Criteria once answered for the whole batch."""

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.as_tensor(super().__call__(input_ids, scores, **kwargs)).all()
