"""Under which names a logged value is kept, which follows from its options and from where it was logged."""

from __future__ import annotations

from typing import NamedTuple

from stepwell.metrics.options import LogOptions
from stepwell_runtime.api import MisconfigurationException

#: Who is shown a value, besides `callback_metrics`.
LOGGER, BAR = 1, 2


class LogSite(NamedTuple):
    """Where `self.log` was called."""

    #: The machine whose pass the value is reduced over, or "" outside any.
    scope: str
    #: "batch", or else that machine's state, so that start hooks, steps and end hooks don't mix their values.
    phase: str
    loader: int | None = None
    several_loaders: bool = False


class Route(NamedTuple):
    """What to do with the values of one name from one site."""

    scope: str
    step_key: str | None
    epoch_key: str | None
    #: The name without "_step" or "_epoch", if it has both.
    alias: str | None
    shown: int
    reduction: str
    sync: bool
    loader: int | None
    #: Names the accumulator.
    slot: str
    #: Whether it stays this rank's own even if it's a `Metric`.
    own: bool = False


def route(name: str, options: LogOptions, site: LogSite) -> Route:
    if not isinstance(name, str) or not name:
        raise MisconfigurationException(f"{name!r} can't name a logged value. Give some text, such as 'val_loss'.")
    on_step = options.on_step
    on_epoch = options.on_epoch
    in_batch = site.phase == "batch"
    training_batch = in_batch and site.scope == "train_epoch"
    if on_step is None:
        on_step = in_batch and (training_batch or on_epoch is False)
    if on_epoch is None:
        on_epoch = not (training_batch and on_step)
    if on_step and not in_batch:
        raise MisconfigurationException(
            f"self.log({name!r}, on_step=True) was called outside a batch, where there is no step. Leave on_step out."
        )
    if not (on_step or on_epoch):
        raise MisconfigurationException(
            f"self.log({name!r}) would record nothing here with on_epoch=False and no step. Leave on_epoch out."
        )
    end = f"/dataloader_idx_{site.loader}" if site.several_loaders and options.add_dataloader_idx else ""
    both = on_step and on_epoch
    return Route(
        scope=site.scope,
        step_key=f"{name}{'_step' * both}{end}" if on_step else None,
        epoch_key=f"{name}{'_epoch' * both}{end}" if on_epoch else None,
        alias=name + end if both else None,
        shown=LOGGER * options.logger | BAR * options.prog_bar,
        reduction=options.reduce_fx,
        sync=options.sync_dist,
        loader=site.loader,
        slot=f"{site.scope} {site.phase} {name}{end}",
        own=options.rank_zero_only,
    )
