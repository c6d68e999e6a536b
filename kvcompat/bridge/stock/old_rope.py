"""The rotary embedding of a stock model as it was for an old caller, where the host's gives other angles."""

from typing import Any

from torch import nn

from kvcompat import history
from kvcompat.bridge.calls.old_meanings import length_of_call
from kvcompat.bridge.detect.survey import Survey
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import Date
from kvcompat.dating.origin import users_function
from kvcompat.errors import CompatError
from kvcompat.history.releases import OLDEST, Release, spell
from kvcompat.host.modules import kept, twin
from kvcompat.host.version import RELEASE
from kvcompat.legacy.rotary import RotaryEmbedding, is_retuned
from kvcompat.ops.rotary import rope_of


def parts_for(family: Family, decoder: Any, attentions: list[Any], caller: Date) -> dict[str, Any]:
    """Dynamic scaling has changed its rules, and tables were made before `model.half()` could round frequencies."""
    if not (family.rotary and attentions and caller.is_before(history.VERSION_FIVE)):
        return {}
    owner = decoder if "rotary_emb" in decoder._modules else attentions[0]
    rotary: Any = getattr(owner, "_modules", {}).get("rotary_emb")
    if not isinstance(rotary, family.rotary_class) or rotary._forward_hooks or users_function(rotary.forward):
        return {}
    is_other = rope_of(rotary).kind == "dynamic" or (_is_rounded(rotary) and _had_tables(family, caller.last))
    if not is_other or _had_tables(family, RELEASE) or is_retuned(rotary):
        return {}
    if "old_rotary" not in (store := kept(rotary)):
        store["old_rotary"] = RotaryEmbedding.from_config(decoder.config)
    store["old_rotary"].written_for = OLDEST if _had_tables(family, caller.last) else caller.last
    return {"rotary_emb": store["old_rotary"]} if owner is decoder else _within(decoder, store["old_rotary"])


class _Unused(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> None:
        return None


def parts_beside_tuples(family: Family, decoder: Any, found: Survey) -> dict[str, Any]:
    """Tuple attention makes its own angles. Under dynamic scaling the model's would wait for the device, in vain."""
    rotary = decoder._modules.get("rotary_emb")
    if not (family.rotary and isinstance(rotary, family.rotary_class) and rope_of(rotary).depends_on_length):
        return {}
    conventions = *found.conventions, *found.layers.values()
    is_wanted = any(
        it.release >= family.milestones.rotates_rows or "position_embeddings" in it.parameters for it in conventions
    )
    return {} if is_wanted or family.host_indexes_tables else {"rotary_emb": _Unused()}


def _within(module: nn.Module, rotary: Any) -> dict[str, Any]:
    """Twins of its parts, for a host on which each attention has its own."""
    return {
        name: rotary
        if name == "rotary_emb"
        else twin(part, _modules=_within(part, rotary))
        if part and part._modules
        else part
        for name, part in module._modules.items()
    }


def _had_tables(family: Family, release: Release) -> bool:
    return release < history.TABLES_FROM_POSITIONS or family.past.at(release).get("rotary()") == "x,seq_len"


def _is_rounded(rotary: Any) -> bool:
    return rotary is not None and getattr(rotary._buffers.get("inv_freq"), "itemsize", 4) < 4


def refuse_rounded_tables(family: Family, decoder: Any, arguments: dict[str, Any], release: Release) -> None:
    """A table that was made after `model.half()` had its positions and angles rounded too."""
    if not (family.rotary and _is_rounded(decoder._modules.get("rotary_emb")) and _had_tables(family, release)):
        return
    is_late = family.name == "falcon" and release < history.FALCON_UNFOLDED
    if is_late or length_of_call(arguments) > decoder.config.max_position_embeddings:
        raise CompatError(
            f"This model was cast to half precision after it was built, and transformers {spell(release)} would now "
            "compute its rotary table in that precision, which kvcompat does not imitate. Name the dtype in "
            "from_pretrained instead."
        )
