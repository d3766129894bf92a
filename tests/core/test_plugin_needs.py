"""What a plugin can ask of a bare `Runtime`: other plugins, the ranks, and how a resume stands."""

import pytest

import stepwell as sw
from stepwell.checkpoints import Checkpoints
from stepwell.metrics import Metrics
from stepwell.plugin import Ranks
from stepwell.recovery import Recovery
from tests.models import Boom, Regressor, boom


def test_a_missing_plugin_is_named_with_the_one_that_needs_it():
    runtime = sw.Runtime()
    with pytest.raises(sw.MisconfigurationException, match="Recovery needs the plugin Checkpoints"):
        runtime.require_plugin(Checkpoints, Recovery())
    assert runtime.plugins == []


def test_a_required_plugin_is_added_once():
    runtime = sw.Runtime()
    metrics = runtime.require_plugin(Metrics, add=True)
    assert runtime.require_plugin(Metrics, add=True) is runtime.require_plugin(Metrics) is metrics
    assert runtime.plugins == [metrics] and len(runtime.bus.subscribers("log")) == 1


def test_a_bare_runtime_is_the_only_rank():
    runtime = sw.Runtime()
    assert (runtime.world_size, runtime.global_rank, runtime.local_rank, runtime.is_global_zero) == (1, 0, 0, True)
    assert runtime.ranks.exchange("mine", "a label") == ["mine"] and runtime.ranks.broadcast(3) == 3


def test_built_in_plugins_go_by_the_ranks_that_a_users_plugin_supplies(capsys):
    class Second(Ranks):
        world_size, global_rank = 2, 1

        def attach(self, runtime):
            runtime.ranks = self

    for ranks, prints in (([], True), ([Second()], False)):
        module = Regressor()
        sw.Runtime(max_steps=1, plugins=[*ranks, sw.callbacks.ModelSummary()]).fit(module)
        assert module.global_rank == len(ranks) and any(capsys.readouterr()) == prints


def test_the_state_is_torn_only_by_a_failure_inside_the_update():
    def torn_at_failure(runtime):
        found = []
        runtime.on("train_batch.failed", lambda event: found.append(runtime.torn))
        with pytest.raises(Boom):
            runtime.fit(Regressor())
        return found[0]

    early = sw.Runtime(max_steps=1)
    early.on("backward.ready", boom)
    assert torn_at_failure(early) is None

    late = sw.Runtime(max_steps=1)
    late.on("train.ready", lambda event: late.optimizers[0].register_step_post_hook(boom))
    assert "optimizer" in torn_at_failure(late)


def test_a_run_is_resuming_until_it_has_arrived():
    first = sw.Runtime(max_steps=2, plugins=[checkpoints := Checkpoints(), Recovery()])
    first.fit(Regressor())
    checkpoints.save("two.ckpt")
    second, seen = sw.Runtime(max_steps=3, plugins=[Checkpoints(), Recovery()]), []
    for signal in ("restore.completed", "forward.ready"):
        second.on(signal, lambda event: seen.append((second.resuming, second.current_unit is not None)))
    second.fit(Regressor(), ckpt_path="two.ckpt")
    assert seen == [(True, False), (False, True)]
