import pytest

import stepwell as sw
from stepwell.callbacks import LambdaCallback
from tests.callbacks.helpers import trainer
from tests.models import Regressor


def test_functions_are_heard_as_hooks():
    heard = []
    callback = LambdaCallback(
        setup=lambda trainer, module, stage: heard.append(stage),
        on_train_epoch_end=lambda trainer, module: heard.append(trainer.global_step),
        on_train_end=None,
    )
    trainer(callback, max_epochs=2).fit(Regressor())
    assert heard == ["fit", 4, 8]


@pytest.mark.parametrize(
    ("hooks", "message"), [({"on_train_ends": print}, "'on_train_end'"), ({"setup": 3}, "setup=3")]
)
def test_an_unknown_hook_or_a_value_that_is_no_function_is_refused(hooks, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        LambdaCallback(**hooks)
