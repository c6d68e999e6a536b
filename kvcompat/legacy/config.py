"""Settings that old code reads and writes, and that the host keeps elsewhere or refuses."""

from types import FrameType
from typing import Any

from transformers import PretrainedConfig

from kvcompat import history
from kvcompat.dating.callers import accessing_frame
from kvcompat.host import capabilities, rope
from kvcompat.host.compiler import is_compiling
from kvcompat.legacy.attributes import absent, for_class, is_hidden
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal


class _Moved:
    """An attribute that is now a key. To transformers it stays an ordinary attribute, which is usually absent."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self.key = name, key

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:
            return for_class(self, owner, self.name)
        if self.name in vars(config):
            return vars(config)[self.name]
        if not is_compiling() and self.key in rope.parameters(config) and self._is_known_to(accessing_frame()):
            return config.rope_parameters[self.key]
        raise absent(type(config), self.name)

    def _is_known_to(self, frame: FrameType) -> bool:
        """Undated code that probes for it would fall back on a default, and so on other frequencies."""
        return date_asking(frame).may_be_before(history.ROPE_PARAMETERS) or not is_hidden(frame)

    def __set__(self, config: Any, value: Any) -> None:
        # The host would ignore the write, so no code that works there depends on it.
        if self.key in rope.parameters(config) and date_asking(accessing_frame()).may_be_before(
            history.ROPE_PARAMETERS
        ):
            config.rope_parameters = {**config.rope_parameters, self.key: value}
            vars(config).pop(self.name, None)
        else:
            vars(config)[self.name] = value

    def __delete__(self, config: Any) -> None:
        del vars(config)[self.name]


class _Scaling(dict[str, Any]):
    """The old dictionary, which code edits in place."""

    def __init__(self, scaling: dict[str, Any], parameters: dict[str, Any]) -> None:
        super().__init__(scaling)
        self._parameters = parameters

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._parameters.update({key: value, "rope_type": value} if key == "type" else {key: value})

    def __missing__(self, key: str) -> Any:
        return self._parameters[key]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _RopeScaling:
    def __init__(self, host: property) -> None:
        self.host = host

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None or is_compiling():
            return self.host.__get__(config, owner)
        if not date_asking(accessing_frame()).means_old(history.ROPE_PARAMETERS, "what a config's rope_scaling holds"):
            return self.host.__get__(config, owner)
        if any(isinstance(value, dict) for value in rope.parameters(config).values()):
            return self.host.__get__(config, owner)  # a setting for each kind of layer has no old form
        scaling = rope.rope_scaling(config)
        return scaling and _Scaling(scaling, config.rope_parameters)

    def __set__(self, config: Any, value: Any) -> None:
        if "rope_theta" in rope.parameters(config) and "rope_theta" not in (value or {}):
            rope.set_rope_scaling(config, value)  # the host would forget the base, and then fail to build the model
        else:
            self.host.__set__(config, value)


def install(config_class: Any, moved: dict[str, str]) -> None:
    if not (capabilities.has_rope_parameters and moved):
        return
    for name, key in moved.items():
        journal.set(config_class, name, _Moved(name, key))
    journal.set(config_class, "rope_scaling", _RopeScaling(config_class.rope_scaling))


def install_weights_switch() -> None:
    """Setting `output_attentions` under sdpa made the model fall back on eager attention, and is now an error."""
    host = vars(PretrainedConfig).get("output_attentions")
    if not isinstance(host, property):
        return

    def __set__(config: Any, value: bool) -> None:
        if value and date_asking(accessing_frame()).is_old:
            config._output_attentions = value
        else:
            host.__set__(config, value)

    journal.set(PretrainedConfig, "output_attentions", host.setter(__set__))
