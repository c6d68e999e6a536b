"""The way into `generate`. A call that involves nothing bridged or old is the host's alone."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.context import is_generating
from kvcompat.bridge.ownership import calls_for_pairs
from kvcompat.bridge.run import eviction
from kvcompat.caches.forms import is_pairs, reported_length
from kvcompat.caches.pairs import PairCache
from kvcompat.caches.token_log import TokenLog, read_log
from kvcompat.dating.dates import CURRENT, Date
from kvcompat.dating.functions import named, parameter_names
from kvcompat.errors import CompatError
from kvcompat.generation import by_host, links, ownership, settings, stop_strings
from kvcompat.generation.conventions import Conventions, users_hook
from kvcompat.generation.drafts import speculation
from kvcompat.generation.loop.run import Generation, current_run
from kvcompat.generation.loop.undo import copied
from kvcompat.generation.old import loops
from kvcompat.generation.request import Request
from kvcompat.generation.resume import align, ending, recording
from kvcompat.generation.search import install as searches
from kvcompat.generation.settings import DatedCall, dated_call
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.cache import given_cache
from kvcompat.patching import assigned, process


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = state.date_for(self)
        is_dated = caller.is_old or searches.are_needed(self, kwargs)
        if not (is_dated or dated_call.get() or caller.is_before(history.GENERATE_RETURNS_CACHE)):
            return convene(self, caller, args, kwargs)
        kwargs = named(parameter_names(original), args, kwargs)
        if settings.is_ours(caller):
            settings.resolve(self, kwargs, caller)
        if "head_mask" in kwargs and _ignored_head_mask(self, caller):
            del kwargs["head_mask"]
        wants_tuples = ownership.wants_tuples(self, kwargs, caller)
        with assigned(dated_call, DatedCall(self, caller, kwargs.get("max_length") is not None) if is_dated else None):
            outputs = convene(self, caller, (), kwargs)
        return ownership.with_tuples(outputs) if wants_tuples else outputs

    def convene(self: Any, caller: Date, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loops.reclaim(self)
        conventions = Conventions(self, caller)
        is_nested = conventions.caller is CURRENT and recording.is_paused.get() and not conventions.is_old
        if is_nested or not (_concerns_us(conventions, given_cache(kwargs), kwargs) or loops.are_replaced(self)):
            return original(self, *args, **kwargs)
        request = Request(original, self, args, kwargs)
        _supply_leading_bos(request, caller)
        if caller.is_old and request.embeddings is not None:
            kwargs = kwargs | request.arguments
        return _dispatch(original, request, conventions, partial(original, self, *args, **kwargs))

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.is_installed or kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
            return original(self, *args, **kwargs)
        return state.by_keyword(run, self, *args, **kwargs)

    return generate


def _ignored_head_mask(model: Any, caller: Date) -> bool:
    """A stock decoder's `generate` accepted one, and did not pass it on."""
    is_stock = not (model.config.is_encoder_decoder or users_hook(model, host.PREPARE))
    return is_stock and caller.is_before(history.PASSES_ALL_KEYWORDS)


def _dispatch(
    original: Callable[..., Any], request: Request, conventions: Conventions, as_given: Callable[[], Any]
) -> Any:
    is_drafting = speculation.wants_drafts(request)
    if not _has_work(request, conventions, is_drafting):
        with assigned(recording.is_paused, True):
            return as_given()
    if loops.is_users(request):
        return _with_users_loop(original, request)
    stop_strings.supply(request)
    with torch.no_grad():
        return _generate(original, request, conventions, is_drafting)


def _concerns_us(conventions: Conventions, cache: Any, kwargs: dict[str, Any]) -> bool:
    family, decoder = conventions.family, conventions.decoder
    if family is not None and (
        eviction.claim(decoder, cache) or calls_for_pairs(family, decoder, cache, conventions.caller)
    ):
        return True
    is_refused = is_pairs(cache) and capabilities.refuses_tuples
    return conventions.is_bridged or conventions.is_old or is_refused or "cache_input" in kwargs


def _has_work(request: Request, conventions: Conventions, is_drafting: bool) -> bool:
    """Outside the families, a stock model that neither gets nor returns a cache needs nothing from us."""
    model = request.model
    if conventions.is_old or conventions.family is not None or is_drafting or loops.is_users(request):
        return True
    if host.has_no_key_value_cache(model) or model.config.is_encoder_decoder or getattr(request.ids, "ndim", 2) != 2:
        return False
    uses_cache = request.cache is not None or request.cache_input or request.setting("return_dict_in_generate")
    return bool(uses_cache or (request.has("stop_strings") and not capabilities.knows_stop_strings))


def _generate(original: Callable[..., Any], request: Request, conventions: Conventions, is_drafting: bool) -> Any:
    given, is_hosts = request.cache, by_host.suits(request, conventions)
    if given is not None and request.has("cache_implementation"):
        raise CompatError("generate was given both a cache and cache_implementation. Leave out one of the two.")
    if is_drafting and not is_hosts:
        speculation.refuse_irreversible(request)
    callers_cache = ownership.take(request, conventions)
    cache = (
        copied(given)
        if callers_cache is None
        else callers_cache.start.for_host()
        if callers_cache.start.is_hosts
        else callers_cache.start.working_copy()
    )
    logged = read_log(cache)
    # A hook for the host may have filled the cache with more than the input, as prompt tuning does.
    is_filled = logged or (reported_length(cache) and not (is_hosts and conventions.has_hooks))
    begun = _begin(request, conventions, cache) if is_filled else None
    cache = begun.cache if begun else cache
    if not (begun and begun.log.seen) and not ownership.is_wanted_empty(cache, conventions):
        cache = None
    if cache is not None:
        request.take("cache_implementation")  # the model's default

    if is_hosts and (begun is None or by_host.can_continue(request, conventions, begun)):
        outputs, final = by_host.run(original, request, cache, begun)
    else:
        outputs, final = _run(original, request, conventions, cache, begun, logged)
    if final is not None:
        final = ownership.settled(callers_cache, given, final)
        recording.note_date(request.model, final)
        if isinstance(outputs, Mapping):
            outputs[host.CACHE_KEYWORD] = final  # type: ignore[index]
    return outputs


def _run(
    original: Callable[..., Any],
    request: Request,
    conventions: Conventions,
    cache: Any,
    begun: align.Turn | None,
    logged: TokenLog | None,
) -> tuple[Any, Any]:
    """The outputs, and the cache if anyone will see it."""
    drafts = speculation.Speculation(request, conventions) if speculation.wants_drafts(request) else None
    if begun and (mask := request.arguments.get("attention_mask")) is not None:
        request.arguments["attention_mask"] = mask[:, -request.tokens().shape[1] :]
    if getattr(cache, "is_compileable", False):
        request.arguments[host.CACHE_KEYWORD] = cache  # the host compiles the steps if it sees one

    run = Generation(request, conventions, cache, begun, drafts)
    links.attach(run)
    try:
        with assigned(current_run, run), assigned(is_generating, True):
            outputs = original(request.model, **request.arguments)
    except BaseException as error:
        ending.abandon(run, logged, error)
        raise
    is_mapping = isinstance(outputs, Mapping)
    if run.sequences is None or (not is_mapping and request.cache is None):
        return outputs, None
    return outputs, ending.finish(run, outputs["sequences"] if is_mapping else outputs)


def _begin(request: Request, conventions: Conventions, cache: Any) -> align.Turn:
    if request.setting("use_cache") is False:
        raise CompatError("generate was given a filled cache and use_cache=False. Leave out one of the two.")
    if request.setting("penalty_alpha") or request.setting("token_healing") or request.model.config.is_encoder_decoder:
        raise CompatError(
            "Contrastive search, token healing and this encoder-decoder model cannot start from a filled cache. "
            "Pass the whole history without one."
        )
    if request.setting("is_assistant"):
        request.cache_input = "history"
    return align.begin(request, conventions, cache)


def _with_users_loop(original: Callable[..., Any], request: Request) -> Any:
    """The user's loop decides what each step is fed, as one that is called directly does."""
    cache = request.cache
    if request.cache_input is not None or speculation.wants_drafts(request):
        raise CompatError("This model has a decoding loop of its own, which knows neither cache_input nor drafts.")
    if isinstance(cache, tuple) and capabilities.refuses_tuples:
        cache = PairCache(cache)
    return original(request.model, **request.arguments, **({} if cache is None else {host.CACHE_KEYWORD: cache}))


def _supply_leading_bos(request: Request, caller: Date) -> None:
    """What is generated from embeddings alone began with it, also for processors, criteria and streamers."""
    embeddings, bos = request.embeddings, request.setting("bos_token_id")
    if request.ids is not None or embeddings is None or bos is None or request.model.config.is_encoder_decoder:
        return
    subject = "whether what is generated from embeddings begins with a BOS"
    if capabilities.omits_leading_bos and caller.means_old(history.NO_LEADING_BOS, subject):
        request.ids = request.arguments["input_ids"] = torch.full((len(embeddings), 1), bos, device=embeddings.device)
        if not request.has("attention_mask"):  # the host would size it by the BOS
            request.arguments["attention_mask"] = request.ids.new_ones(embeddings.shape[:2])
        if not (hasattr(request.model, "_prepare_generated_length") or request.setting("max_new_tokens")):
            for name in ("min_length", "max_length"):  # from which this host takes the embeddings, out of our reach
                request.arguments[name] = (request.setting(name) or 0) + embeddings.shape[1]
