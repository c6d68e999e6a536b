"""The rules, in the order in which they run. docs/rules.md shows a before and after for each."""

from kvcompat_migrate.rules import attention, caches, models, names, rotary

RULES = (
    # The first three choose the arguments of the decorator that the fourth writes.
    attention.MASK,
    attention.TUPLE_CACHE,
    attention.CACHE_POSITION,
    attention.SIGNATURE,
    attention.ATTRIBUTES,
    attention.LAYER_CALLS,
    attention.LAYER_IDX,
    rotary.CALLS,
    rotary.CLASSES,
    rotary.APPLY,
    rotary.SETTINGS,
    # A cache is read from its output before the rules for its members wrap it.
    caches.KEYWORD_RULE,
    caches.READS,
    caches.PASSING,
    caches.REUSE,
    caches.LENGTHS,
    caches.LISTS,
    caches.CONVERTERS,
    caches.CROP,
    caches.SUBCLASS,
    caches.SINK_CACHE,
    models.FORWARD,
    models.MASKS,
    models.GENERATE,
    models.BUFFERS,
    models.DEFAULTS,
    # This one drops the imports whose every use the others have replaced.
    names.REMOVED,
    names.TODO,
)
