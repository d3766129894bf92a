import signal
import sys

import pytest

import stepwell as sw
from tests.hooks.helpers import quiet
from tests.models import Boom, Regressor, boom, quiet_trainer


class Witness(sw.Callback):
    def __init__(self):
        self.heard = []

    def on_keyboard_interrupt(self, trainer, module):
        self.heard.append(("on_keyboard_interrupt", sys.exc_info()[0]))

    def on_exception(self, trainer, module, exception):
        self.heard.append(("on_exception", type(exception)))


BOTH = [("on_keyboard_interrupt", KeyboardInterrupt), ("on_exception", KeyboardInterrupt)]


def test_fit_returns_from_a_keyboard_interrupt_that_the_users_code_raised():
    class Interrupting(Regressor):
        def on_train_batch_start(self):
            raise KeyboardInterrupt

    witness = Witness()
    trainer = quiet(callbacks=witness)
    try:
        trainer.fit(Interrupting())
    except KeyboardInterrupt:
        pytest.fail("fit raised it")
    assert witness.heard == BOTH and trainer.interrupted


def test_a_real_ctrl_c_is_heard_while_it_is_handled_and_then_raised():
    witness, module = Witness(), Regressor()
    module.on_after_backward = lambda: signal.raise_signal(signal.SIGINT)
    trainer = quiet(callbacks=witness)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(module)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert witness.heard == BOTH and trainer.interrupted


@pytest.mark.parametrize("source", ["configure_callbacks", "subscribe", "plugin", "on_train_start"])
def test_an_error_as_the_run_begins_reaches_on_exception_once(source):
    witness, module, heard = Witness(), Regressor(), []
    module.on_exception = heard.append
    trainer = quiet_trainer(callbacks=witness)
    trainer.validate(module, verbose=False)
    if source == "plugin":
        trainer.on("run.ready", boom, order=sw.Order.PLACE)
    else:
        setattr(module if source == "configure_callbacks" else witness, source, boom)
    for runs in (1, 2):
        with pytest.raises(Boom):
            trainer.fit(module)
        assert witness.heard == [("on_exception", Boom)] * runs and len(heard) == runs and trainer.interrupted
