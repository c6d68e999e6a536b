"""Leave a cache that the next turn can continue from, however `generate` ended."""

from typing import Any

import torch

from kvcompat.caches.crop import cut
from kvcompat.caches.forms import is_object, reported_length
from kvcompat.caches.token_log import PAD, TokenLog, read_log, write_log
from kvcompat.errors import CompatError
from kvcompat.generation.loop.rows import select_rows
from kvcompat.generation.loop.run import Generation
from kvcompat.generation.request import Request
from kvcompat.generation.resume.conversation import has_ended
from kvcompat.generation.resume.matching import agree, leading


def finish(run: Generation, sequences: torch.Tensor) -> Any:
    """The run's cache, remembering the sequences that are returned."""
    run.take_back_drafts()
    cache, generated = run.cache, run.talk.generated(sequences)
    if cache is None or run.steps.is_seq2seq:
        return cache
    tokens = joined(run.talk.prompt[:: run.request.copies], generated, run.request)
    if run.steps.has_beams:
        return _of_best_beams(run, cache, tokens)
    held = tokens.shape[1] - 1  # a host that looks for stops a step late takes that step back
    if run.is_contrastive and reported_length(cache) > held:  # which has fed the last token too
        try:
            cache = cut(cache, held, held + 1)
        except CompatError:
            held += 1
    write_log(cache, TokenLog((tokens,), min(run.seen, held), run.talk.offset))
    return cache


def joined(prompt: torch.Tensor, generated: torch.Tensor, request: Request) -> torch.Tensor:
    """A row of tokens for each returned sequence."""
    prompt = prompt.repeat_interleave(len(generated) // len(prompt), dim=0)
    return torch.cat((prompt, _without_filler(generated, request)), dim=1)


def _without_filler(generated: torch.Tensor, request: Request) -> torch.Tensor:
    """A row that ends before the others is filled up with padding."""
    is_filler = torch.nn.functional.pad(has_ended(generated, request.ends), (1, 0))[:, :-1]
    if request.has_other_stops and request.pad is not None and len(generated) > 1:
        is_filler = is_filler | (generated == request.pad).flip(1).cummin(dim=1).values.flip(1)
    return generated.masked_fill(is_filler, PAD)


def _of_best_beams(run: Generation, cache: Any, tokens: torch.Tensor) -> Any:
    """The cache has the beams that were still running. Each result takes the one that it shares most with."""
    beams, log = run.request.beams, read_log(cache)
    if log is None:
        return cache
    each, running = len(tokens) * beams // log.rows, log.tokens
    rows, common = [], min(log.seen, tokens.shape[1] - 1)
    for index, result in enumerate(tokens):
        first = index // each * beams
        length, row = max((leading(agree(running[row], result)), row) for row in range(first, first + beams))
        rows.append(row)
        common = min(common, length) if (result[length : log.seen] != PAD).any() else common
    cache = select_rows(run.model, cache, torch.tensor(rows), log.rows)
    try:
        cache = cut(cache, common, log.seen) if common < log.seen else cache
    except CompatError:
        _spoil(cache)
    else:
        offset = None if run.talk.offset is None else run.talk.offset[rows]
        write_log(cache, TokenLog((tokens,), common, offset))
    return cache


def abandon(run: Generation, logged: TokenLog | None, error: BaseException) -> None:
    """After a failure, put the caller's own cache object back as far as it can be."""
    cache, turn = run.request.cache, run.turn
    if not is_object(cache):
        return
    start, log = (turn.log.seen, turn.log.cropped(turn.log.seen)) if turn else (0, None)
    if turn and turn.is_untouched and logged and logged.rows == turn.log.rows:
        log = logged  # with its pending token
    try:
        if run.sequences is not None:
            _rewind(run, cache, start, isinstance(error, CompatError))
    except CompatError:
        if run.is_in_model or run.request.copies > 1:
            _spoil(cache)
        else:
            write_log(cache, run.talk.log(run.sequences, run.seen))
    else:
        write_log(cache, log)


def _rewind(run: Generation, cache: Any, start: int, is_refusal: bool) -> None:
    # A refusal comes before anything changes, and the feeder undoes its own attempts.
    if run.held > start or not (is_refusal or run.feeder.has_restored):
        cut(cache, start, run.held)
    if start and (copies := run.request.copies) > 1:
        select_rows(run.model, cache, torch.arange(0, len(run.sequences), copies), len(run.sequences))


def _spoil(cache: Any) -> None:
    """With no rows on record, no input fits it."""
    write_log(cache, TokenLog.blank(0, reported_length(cache), torch.device("cpu")))
