"""Configs as they were before 5.0."""

from typing import Any

from kvcompat.host import rope

_MOVED = ("rope_theta", "partial_rotary_factor")
_KEPT_SETTINGS = ("use_cache", "max_length", "rope_scaling", "rope_theta")


class OldConfig:
    """Goes before `PretrainedConfig` among the bases of an old config class."""

    bos_token_id = eos_token_id = pad_token_id = sep_token_id = decoder_start_token_id = None
    add_cross_attention = is_decoder = tie_encoder_decoder = torchscript = False
    cross_attention_hidden_size = None
    rope_scaling: Any = None
    tie_word_embeddings = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        cls.__init__ = cls.__init__  # type: ignore[method-assign]  # or it is given one that skips its parent's
        cls.__annotations__ = {}  # they were not fields, and so their defaults may be lists
        super().__init_subclass__(**kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kept = {name: kwargs[name] for name in _KEPT_SETTINGS if name in kwargs}
        super().__init__(*args, **kwargs)
        vars(self).update(kept)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The old attributes, as transformers' rotary functions read them."""
        scaling, original = self.rope_scaling or {}, "original_max_position_embeddings"
        found = {"rope_type": scaling.get("type", "default"), "rope_theta": 10000.0}
        if scaling:
            found[original] = getattr(self, original, None) or getattr(self, "max_position_embeddings", None)
        return found | {name: it for name in _MOVED if (it := getattr(self, name, None)) is not None} | scaling

    def convert_rope_params_to_dict(self, ignore_keys_at_rope_validation: Any = None, **kwargs: Any) -> Any:
        return kwargs

    def standardize_rope_params(self) -> None:
        """The old attributes stay as they are."""

    def validate_rope(self, *args: Any, **kwargs: Any) -> None:
        """The class's own code does."""

    def _get_generation_parameters(self) -> dict[str, Any]:
        return {}


class _Scaling(dict[str, Any]):
    """Code edits the old dictionary in place."""

    def __init__(self, config: Any, scaling: dict[str, Any]) -> None:
        super().__init__(scaling)
        self._config = config

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        kind = {"type": value, "rope_type": value} if key in ("type", "rope_type") else {}
        rope.set_rope_scaling(self._config, {**self, **kind})

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __missing__(self, key: str) -> Any:
        return rope.parameters(self._config)[key]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _set_fraction(view: Any, fraction: float) -> None:
    view.config.rope_parameters = {**view.config.rope_parameters, "partial_rotary_factor": fraction}


class _RopeView:
    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def rope_scaling(self) -> Any:
        scaling = rope.rope_scaling(self.config)
        return scaling and _Scaling(self.config, scaling)

    @rope_scaling.setter
    def rope_scaling(self, scaling: Any) -> None:
        rope.set_rope_scaling(self.config, scaling)

    rope_theta = rotary_emb_base = property(
        lambda view: rope.rope_theta(view.config), lambda view, theta: rope.set_rope_theta(view.config, theta)
    )
    rotary_pct = partial_rotary_factor = property(lambda view: rope.rotary_fraction(view.config), _set_fraction)


def ask_for_weights(config: Any, wanted: bool) -> None:
    """`config.output_attentions = wanted`. sdpa used to fall back on eager attention for it, and now refuses."""
    if wanted and getattr(config, "_attn_implementation", None) == "sdpa":
        config._attn_implementation = "eager"
    config.output_attentions = wanted


def old_config(config: Any) -> Any:
    """An object whose `rope_theta`, `rope_scaling` and `rotary_pct` read and write those of this config."""
    has_moved = not isinstance(config, OldConfig) and "rope_theta" in rope.parameters(config)
    return _RopeView(config) if has_moved else config
