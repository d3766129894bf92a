"""What the tests of hooks and modules share."""

import stepwell as sw
from stepwell.hooks.table import HOOKS

STAGES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


def quiet(**flags):
    """A trainer that prints and writes nothing, and trains one epoch without a sanity check."""
    defaults = {"max_epochs": 1, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}
    return sw.Trainer(**{**defaults, "enable_progress_bar": False, "enable_model_summary": False, **flags})


def listen(owner, heard, label=None, only=None):
    """Makes every hook of `owner`, or those in `only`, append its name to `heard`."""
    other = "module" if isinstance(owner, sw.Callback) else "callback"
    for name in only or [hook.name for hook in HOOKS if hook.owner != other]:
        setattr(owner, name, lambda *_, name=name: heard.append(name if label is None else (label, name)))
    return owner
