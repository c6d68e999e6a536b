"""The stored format of a bounded cache: only tensors, numbers and text, so that `weights_only` can read it."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.architecture import Layer
from kvcompat.eviction.rotation import Rotation
from kvcompat.eviction.storage import Storage
from kvcompat.eviction.tally import Tally

VERSION = 1


class Saved(NamedTuple):
    settings: dict[str, Any]
    tally: Tally
    layers: tuple[Layer, ...]
    tensors: list[dict[str, torch.Tensor]]


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A view would be pickled with all that it is a view of."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def record(settings: dict[str, Any], tally: Tally, layers: tuple[Layer, ...], slots: list[Storage]) -> dict[str, Any]:
    """Without the slots that are still empty."""
    used = max(tally.peaks, default=0)
    kinds = list(dict.fromkeys(layers))
    return {
        "version": VERSION,
        "settings": settings,
        "tally": asdict(tally),
        "kinds": [{"window": it.window, "rotation": it.rotation and asdict(it.rotation)} for it in kinds],
        "layers": list(map(kinds.index, layers)),
        "tensors": [vars(it.map(_alone) if it.keys.shape[2] <= used else it.resized(used)) for it in slots],
    }


def restore(cls: Any, record: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """Saved caches name this function, and their class."""
    if record["version"] > VERSION:
        raise CompatError(
            f"This cache was saved in format {record['version']}, and this kvcompat reads up to {VERSION}. Upgrade it."
        )
    kinds = [Layer(it["window"], it["rotation"] and Rotation(**it["rotation"])) for it in record["kinds"]]
    layers = tuple(kinds[place] for place in record["layers"])
    cache = object.__new__(cls)
    cache.load(Saved(record["settings"], Tally(**record["tally"]), layers, record["tensors"]))
    vars(cache).update(attributes)
    return cache
