"""What makes a file that we write one that Lightning can load, and the other way round."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from stepwell.checkpoints.format.codec import TAG, Decoder

#: Lightning refuses a file without this key, and rewrites the contents of one that is older than its format 2.0.
VERSION = {"pytorch-lightning_version": "2.0.0"}

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_TYPED = "typed_"


def simplify_hyperparameters(encoded: dict[str, Any]) -> None:
    """Lightning would pass our tagged values to `__init__`, so it gets the nearest plain ones: text for a path."""
    for key in _HYPERPARAMETERS:
        if key in encoded and _has_tag(encoded[key]):
            encoded[_TYPED + key], encoded[key] = encoded[key], _untagged(encoded[key])


def restore_hyperparameters(stored: dict[str, Any]) -> None:
    for key in _HYPERPARAMETERS:
        typed = stored.pop(_TYPED + key, None)
        # Unless somebody has edited the file, as people do with torch.load and torch.save.
        if typed is not None and repr(_untagged(typed)) == repr(stored.get(key)):
            stored[key] = typed


def rename_states(checkpoint: dict[str, Any]) -> None:
    """Gives the counters and the loss scale in a file from Lightning 2 the names that they have here."""
    if "scale" in (scaler := checkpoint.get("MixedPrecision") or {}):
        settled = {"unscaled": (), "overflowed": (), "checked": (), "found_inf": False}
        scale = {"format": 1, "scale": scaler["scale"], "good_batches": scaler["_growth_tracker"], **settled}
        checkpoint["plugins"] = {"LossScaling": scale}
    fit = checkpoint.get("loops", {}).get("fit_loop", {})
    if (steps := fit.get("epoch_loop.automatic_optimization.optim_progress")) is not None:
        fit["epoch_loop.batch_loop.optimizer_loop.optim_progress"] = steps
    if (batches := fit.get("epoch_loop.val_loop.batch_progress")) is not None:
        fit["epoch_loop.val_loop.epoch_loop.batch_progress"] = batches


def _has_tag(value: Any) -> bool:
    if isinstance(value, dict):
        return TAG in value or any(map(_has_tag, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_tag, value))


def _untagged(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_untagged, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(TAG)
    if kind is None:
        return {key: _untagged(each) for key, each in value.items()}
    if kind in ("ndarray", "numpy_scalar"):
        plain = Decoder(unpickle=False).decode(value).tolist()
        return plain if value["value"][0][1] in "biufcU" else str(plain)
    if kind in ("Namespace", "SimpleNamespace", "omegaconf"):
        return _with_attributes(_untagged(value["value"]), deep=kind == "omegaconf")
    return _untagged(value["value"])


def _with_attributes(value: Any, deep: bool) -> Any:
    """An `OrderedDict` is the one object whose attributes `torch.load(weights_only=True)` restores."""
    if isinstance(value, list):
        return [_with_attributes(each, deep) for each in value]
    if not isinstance(value, dict):
        return value
    found = OrderedDict((key, _with_attributes(each, deep) if deep else each) for key, each in value.items())
    vars(found).update({key: each for key, each in found.items() if isinstance(key, str) and not hasattr(found, key)})
    return found
