"""What the installed release offers a cache that evicts."""

from typing import Any

from kvcompat import history
from kvcompat.host.cache import cache_utils
from kvcompat.host.version import has

#: Its own SinkCache, if it has one that can be built.
HOST_SINK_CACHES: tuple[Any, ...] = (cache_utils.SinkCache,) if has(history.SINK_CACHE) else ()

#: What a stack of layers builds its mask with, on one release or another: a method, or a name in its module.
MASK_BUILDERS = frozenset(
    {
        "_prepare_attn_mask",
        "_prepare_decoder_attention_mask",
        "_prepare_4d_causal_attention_mask",
        "_prepare_4d_causal_attention_mask_for_sdpa",
        "_update_causal_mask",
        "create_causal_mask",
        "create_sliding_window_causal_mask",
    }
)
