"""Subscribes Lightning's hooks. An empty one that nobody overrides isn't called, unless a profiler is to time it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stepwell.lightning.package import call_as, is_profiled, is_stock
from stepwell_runtime.api import Event, Order, Subscription

_EMPTY_IN = ("Callback", "ModelHooks", "Strategy")


class Hook(NamedTuple):
    signal: str
    name: str
    #: Returns the arguments, or `None` if the hook isn't to be called this time.
    arguments: Callable[[], tuple[Any, ...] | None]
    #: Who hears it, in this order. The "monitors" are the callbacks that save or stop, and the "others" the rest.
    owners: tuple[str, ...] = ("callbacks", "module")
    #: Takes what the module's hook has returned.
    answer: Callable[[Any], None] | None = None


class Step(NamedTuple):
    """A piece of Lightning's bookkeeping, which has its place among the hooks."""

    signal: str
    work: Callable[[], None]
    order: int = Order.USER
    durable: bool = False


class LightningHooks:
    """Each loop lists what it wants heard, whenever it starts. The subscriptions change only if the list does."""

    def attach(self, runtime: Any) -> None:
        self._runtime = runtime
        self._known: dict[str, tuple[list[Any], list[Subscription]]] = {}
        runtime.on("teardown.completed", self._forget, durable=True)

    def subscribe(self, group: str, wanted: list[Hook | Step]) -> None:
        trainer = self._runtime.trainer
        profiled = is_profiled(trainer)
        found: list[Any] = []
        for each in wanted:
            if isinstance(each, Step):
                found.append(each)
                continue
            for kind, owner in _owners(trainer, each.owners):
                if callable(method := getattr(owner, each.name)) and (
                    profiled or not is_stock(owner, each.name, *_EMPTY_IN)
                ):
                    found.append((each, kind, method, profiled, _Identity(owner)))
        known, subscriptions = self._known.get(group, ([], []))
        if found != known:
            for subscription in subscriptions:
                subscription.remove()
            self._known[group] = found, [self._subscribe(each) for each in found]

    def _subscribe(self, entry: Any) -> Subscription:
        on = partial(self._runtime.on, this_run=True, name_only=True)
        if isinstance(entry, Step):
            name = f"lightning.{entry.work.__name__.strip('_')}"
            subscription = on(
                entry.signal, partial(_do, entry.work), order=entry.order, durable=entry.durable, name=name
            )
        else:
            hook, kind, method, profiled, owner = entry
            trainer, key = self._runtime.trainer, owner.value.state_key if kind == "Callback" else kind
            if kind == "Callback":
                method = partial(method, trainer, trainer.lightning_module)
            if profiled:
                label = f"[{kind}]{key if kind == 'Callback' else type(owner.value).__name__}.{hook.name}"
                method = partial(_profile, trainer, label, method)
            answer = hook.answer if kind == "LightningModule" else None
            handler = partial(_call, trainer.lightning_module, hook.name, method, hook.arguments, answer)
            subscription = on(hook.signal, handler, name=f"{key}.{hook.name}")
        return subscription  # type: ignore[no-any-return]

    def _forget(self, event: Event) -> None:
        self._known = {}


class _Identity:
    """Compares by identity, whatever `__eq__` a callback has."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _owners(trainer: Any, groups: tuple[str, ...]) -> list[tuple[str, Any]]:
    monitors = (trainer._package.callbacks.EarlyStopping, trainer._package.callbacks.Checkpoint)
    found = []
    for group in groups:
        if group == "module":
            found.append(("LightningModule", trainer.lightning_module))
        elif group == "strategy":
            found.append(("Strategy", trainer.strategy))
        else:
            fitting = (each for each in trainer.callbacks if isinstance(each, monitors) == (group == "monitors"))
            found += [("Callback", each) for each in (trainer.callbacks if group == "callbacks" else fitting)]
    return found


def _do(work: Callable[[], None], event: Any) -> None:
    work()


def _call(module: Any, name: str, method: Any, arguments: Any, answer: Any, event: Any) -> None:
    if (args := arguments()) is not None:
        returned = call_as(module, name, method, *args)
        if answer is not None:
            answer(returned)


def _profile(trainer: Any, label: str, method: Any, *args: Any) -> Any:
    with trainer.profiler.profile(label):
        return method(*args)
