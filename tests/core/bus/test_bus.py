import dataclasses
import gc
import inspect
import threading
import traceback

import blinker
import pytest
import torch

import stepwell as sw
from stepwell import events
from tests.core.parts import Scheduled, assert_same_bits, bare, listen, validating
from tests.models import Boom, Regressor, boom, loader


def batch_idx(event):
    return event.batch_idx


def assign(field, value):
    return lambda event: setattr(event, field, value)


def trained(runtime, *loaders):
    torch.manual_seed(0)
    module = Regressor()
    runtime.fit(module, *loaders)
    return module


class TestObserving:
    def test_runtimes_share_no_signals(self):
        first, second = bare(), bare()
        heard = listen(first)
        second.fit(Regressor())
        assert heard == []
        assert isinstance(first.bus.namespace, blinker.Namespace)
        assert "run.ready" not in blinker.default_namespace

    def test_a_receiver_connected_through_blinker_is_heard_in_its_turn(self):
        runtime, heard = bare(), []

        def receiver(event):
            heard.append(event.name)

        signal = runtime.bus.signal("train.completed")
        runtime.on("train.completed", lambda event: heard.append("report"), order=sw.Order.REPORT)
        runtime.on("train.completed", lambda event: heard.append("earlier"))
        signal.connect(receiver)
        runtime.fit(Regressor())
        assert isinstance(signal, blinker.Signal)
        assert heard == ["earlier", "train.completed", "report"]
        signal.disconnect(receiver)
        assert len(runtime.bus.subscribers("train.completed")) == 2

    def test_blinkers_muting_works(self):
        runtime = bare()
        heard = listen(runtime, "train.*")
        with runtime.bus.signal("train.started").muted():
            runtime.fit(Regressor())
        assert heard == ["train.ready", "train.processed", "train.completed"]

    def test_the_decorator_returns_the_function_and_a_lambda_survives_collection(self):
        runtime, heard = bare(), []

        def handler(event):
            heard.append("function")

        assert runtime.on("run.completed")(handler) is handler
        runtime.on("run.completed", lambda event: heard.append("lambda"))
        gc.collect()
        runtime.fit(Regressor())
        assert heard == ["function", "lambda"]

    def test_a_removed_subscription_hears_none_of_its_signals(self):
        runtime = bare()
        subscription = runtime.on("*", boom)
        subscription.remove()
        subscription.remove()
        runtime.fit(Regressor())
        assert runtime.bus.subscribers("run.ready") == []

    @pytest.mark.parametrize("state", ["ready", "started", "processed", "completed"])
    def test_every_counts_passes_across_epochs(self, state):
        runtime = bare(max_epochs=3)
        heard = listen(runtime, f"train_batch.{state}", lambda e: (runtime.current_epoch, e.batch_idx), every=3)
        runtime.fit(Regressor())
        assert heard == [(0, 2), (1, 1), (2, 0), (2, 3)]

    def test_once_waits_for_its_condition(self):
        runtime = bare(max_epochs=2)
        always = listen(runtime, "train_batch.ready", batch_idx, when=lambda event: event.batch_idx > 1)
        once = listen(runtime, "train_batch.*", batch_idx, when=lambda event: event.batch_idx > 1, once=True)
        runtime.fit(Regressor())
        assert (always, once) == ([2, 3, 2, 3], [2])

    def test_a_subscription_can_end_with_its_run(self):
        runtime = bare()
        heard = listen(runtime, "run.completed", this_run=True)
        runtime.test(Regressor())
        runtime.test(Regressor())
        assert heard == ["run.completed"]

    def test_changes_from_a_handler_take_effect_at_the_next_signal(self):
        runtime, heard = bare(), []

        @runtime.on("train_batch.ready", once=True)
        def swap(event):
            old.remove()
            runtime.on("train_batch.ready", lambda event: heard.append(("new", event.batch_idx)))

        old = runtime.on("train_batch.ready", lambda event: heard.append(("old", event.batch_idx)))
        runtime.fit(Regressor(), loader(3))
        assert heard == [("old", 0), ("new", 1), ("new", 2)]

    def test_another_thread_can_subscribe_during_a_signal(self):
        runtime, heard = bare(), []

        @runtime.on("train_batch.ready", once=True)
        def wait_for_a_thread(event):
            thread = threading.Thread(target=runtime.on, args=(event.name, lambda e: heard.append(e.batch_idx)))
            thread.start()
            thread.join()

        runtime.fit(Regressor())
        assert heard == [1, 2, 3]

    def test_order_is_declared_and_can_be_listed(self):
        runtime, heard = bare(), []
        for name in ["REPORT", "USER first", "PERSIST", "PLACE", "DECIDE", "USER second"]:
            order = {} if name == "USER first" else {"order": sw.Order[name.split()[0]]}
            runtime.on("run.ready", lambda event: heard.append(runtime.bus.current.name), name=name, **order)
        runtime.fit(Regressor())
        assert heard == ["PLACE", "USER first", "USER second", "DECIDE", "PERSIST", "REPORT"]
        assert [each.name for each in runtime.bus.subscribers("run.ready")] == heard
        assert runtime.bus.current is None

    def test_a_plugin_is_anything_with_attach(self):
        class Plugin:
            def attach(self, runtime):
                self.heard = listen(runtime, "run.completed")

        plugin = Plugin()
        bare(plugins=[plugin]).fit(Regressor())
        assert plugin.heard == ["run.completed"]


class TestEvents:
    def test_a_kept_event_does_not_change(self):
        runtime, module, batches = bare(), Regressor(), list(loader())
        kept = listen(runtime, "train_batch.*", lambda event: event)
        runtime.fit(module, iter(batches))
        runtime.test(Regressor())
        for index, batch in enumerate(batches):
            ready, _, _, completed = kept[4 * index : 4 * index + 4]
            assert (ready.name, ready.outputs, ready.batch_idx) == ("train_batch.ready", None, index)
            assert completed.batch is batch and completed.trainer is runtime and completed.module is module
            assert isinstance(completed, events.BatchEvent) and not completed.outputs["loss"].requires_grad
        with pytest.raises(AttributeError, match="over"):
            kept[0].batch = None

    def test_optimizer_events_carry_the_users_optimizer_and_the_loss(self):
        runtime = bare()
        losses = listen(runtime, "forward.processed", lambda event: event.outputs.item())
        seen = listen(runtime, "optimizer_step.completed", lambda event: (event.optimizer, event.loss.item()))
        runtime.fit(Regressor())
        assert seen == [(runtime.optimizers[0], loss) for loss in losses]

    def test_evaluation_events_say_which_loader(self):
        runtime = bare()
        seen = listen(runtime, "test_batch.completed", lambda e: (e.dataloader_idx, e.batch_idx, e.is_last_batch))
        runtime.test(Regressor(), [loader(2), loader(1)])
        assert seen == [(0, 0, False), (0, 1, True), (1, 0, True)]

    def test_a_validation_leaves_nothing_in_the_next_training_event(self):
        runtime = validating(val_check_interval=1)
        seen = listen(runtime, "train_batch.ready", lambda e: (e.stage, e.dataloader_idx, e.outputs, e.is_last_batch))
        runtime.fit(Regressor(), loader(3), [loader(1), loader(1)])
        assert seen == [("train", 0, None, last) for last in (False, False, True)]

    @pytest.mark.parametrize(
        ("signal", "field"),
        [("train_batch.ready", "batch_idx"), ("train_batch.completed", "batch"), ("train_batch.ready", "bacth")],
    )
    def test_a_field_that_is_not_open_cannot_be_assigned(self, signal, field):
        runtime = bare()
        runtime.on(signal, assign(field, 0))
        with pytest.raises(AttributeError, match=field):
            runtime.fit(Regressor())


class TestAmending:
    def test_the_batch(self):
        runtime, other = bare(), next(iter(loader(1)))
        runtime.on("train_batch.ready", assign("batch", other))
        later = listen(runtime, "train_batch.ready", lambda event: event.batch is other)
        assert_same_bits(trained(runtime), trained(bare(), iter([other] * 4)))
        assert later == [True] * 4

    @pytest.mark.parametrize("signal", ["prepare_loader.ready", "train_epoch.ready"])
    def test_the_loader(self, signal):
        runtime = bare(max_epochs=2)
        runtime.on(signal, assign("loader", loader(6)))
        assert_same_bits(trained(runtime), trained(bare(max_epochs=2), loader(6)))

    def test_the_loss(self):
        runtime = bare()
        runtime.on("backward.ready", lambda event: setattr(event, "loss", event.loss * 0))
        assert_same_bits(trained(runtime), trained(bare(max_epochs=0)))

    @pytest.mark.parametrize("signal", ["fetch.processed", "train_batch.ready"])
    def test_is_last_batch_ends_the_epoch_and_its_window(self, signal):
        runtime = bare(max_epochs=2, accumulate_grad_batches=4)
        runtime.on(signal, assign("is_last_batch", True), when=lambda event: event.batch_idx == 1)
        limited = bare(max_epochs=2, accumulate_grad_batches=4, limit_train_batches=2)
        assert_same_bits(trained(runtime), trained(limited))
        assert runtime.global_step == 2

    def test_a_plateau_schedulers_metric(self):
        class Plateau(Regressor):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.125)
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}

        runtime, scores = bare(max_epochs=3), {"score": iter([2.0, 1.0, 5.0])}
        runtime.on("scheduler_step.ready", lambda event: setattr(event, "metric", next(scores[event.monitor])))
        rates = listen(runtime, "train_epoch.completed", lambda event: runtime.optimizers[0].param_groups[0]["lr"])
        runtime.fit(Plateau())
        assert rates == [0.125, 0.125, 0.0625]

    def test_a_runs_options_and_result(self):
        runtime = bare()

        @runtime.on("run.ready")
        def use_other_data(event):
            event.options = dataclasses.replace(event.options, loaders={"predict": loader(5)})

        runtime.on("run.processed", lambda event: setattr(event, "result", len(event.result)))
        assert runtime.predict(Regressor()) == 5

    def test_a_veto_skips_the_update_and_the_step_schedulers(self):
        runtime, module = bare(), Scheduled(interval="step")
        runtime.on("closure.processed", assign("skip_update", True), when=lambda event: event.batch_idx in (0, 2))
        seen = listen(
            runtime, "train_batch.*ed", lambda e: module.layer.bias.tolist(), when=lambda e: e.state != "processed"
        )
        runtime.fit(module)
        assert [before != after for before, after in zip(seen[::2], seen[1::2], strict=True)] == [False, True] * 2
        assert runtime.optimizers[0].param_groups[0]["lr"] == 0.125 / 4
        assert runtime.global_step == 2


class TestWrapping:
    def test_wrappers_nest_by_order_between_started_and_processed(self):
        runtime = bare()
        heard = listen(runtime, "forward.*")
        for order in (sw.Order.REPORT, sw.Order.PLACE):

            def wrapper(event, work, label=order.name):
                heard.append(f"enter {label}")
                result = work()
                heard.append(f"leave {label}")
                return result

            runtime.bus.around("forward", wrapper, order=order)
        runtime.fit(Regressor(), loader(1))
        inside = ["enter PLACE", "enter REPORT", "leave REPORT", "leave PLACE"]
        assert heard == ["forward.ready", "forward.started", *inside, "forward.processed", "forward.completed"]

    def test_a_wrapper_can_give_its_own_result_until_it_is_removed(self):
        runtime = bare()
        subscription = runtime.bus.around("forward", lambda event, work: event.batch_idx)
        assert runtime.predict(Regressor()) == [0, 1]
        subscription.remove()
        assert runtime.predict(Regressor())[0].shape == (2, 2)

    def test_a_wrapper_can_stand_in_for_a_whole_run(self):
        runtime = bare()
        runtime.bus.around("run", lambda event, work: f"{event.options.fn} elsewhere")
        heard = listen(runtime)
        assert runtime.test(Regressor()) == "test elsewhere"
        assert heard == ["run.ready", "run.started", "run.processed", "run.completed"]

    def test_around_handlers_wraps_old_and_new_ones(self):
        runtime, wrapped = bare(), []
        heard = listen(runtime, "run.ready", name="old")

        def wrapper(event, work):
            wrapped.append((runtime.bus.current.name, len(heard)))
            work()

        subscription = runtime.bus.around_handlers(wrapper)
        runtime.on("run.completed", lambda event: None, name="new")
        runtime.test(Regressor())
        subscription.remove()
        runtime.test(Regressor())
        assert wrapped == [("old", 0), ("new", 1)]


class TestFailing:
    def test_a_handlers_exception_names_the_handler_and_the_signal(self):
        runtime = bare()
        runtime.on("backward.processed", boom)
        with pytest.raises(Boom) as caught:
            runtime.fit(Regressor())
        (note,) = caught.value.__notes__
        assert "boom" in note and "backward.processed" in note

    @pytest.mark.parametrize("pattern", ["*.failed", "teardown.*"])
    def test_the_way_out_reaches_everybody_and_the_first_exception_is_raised(self, pattern):
        runtime = bare()
        runtime.on("train_epoch.ready", boom)
        runtime.on(pattern, lambda event: 1 / 0)
        seen = listen(runtime, pattern, lambda event: event.exception)
        with pytest.raises(Boom) as caught:
            runtime.fit(Regressor())
        assert seen == [caught.value] * (3 if pattern == "*.failed" else 4)
        assert "ZeroDivisionError" in " ".join(caught.value.__notes__)

    def test_a_failure_in_teardown_fails_a_good_run_after_everybody_has_heard(self):
        runtime = bare()
        runtime.on("teardown.ready", boom)
        runtime.on("teardown.processed", lambda event: 1 / 0)
        heard = listen(runtime)
        with pytest.raises(Boom):
            runtime.fit(Regressor())
        assert heard[-5:] == [*(f"teardown.{s}" for s in ("ready", "started", "processed", "completed")), "run.failed"]

    @pytest.mark.parametrize("signal", ["run.ready", "setup.ready", "forward.ready", "run.processed"])
    def test_the_run_is_known_to_be_interrupted_at_run_failed(self, signal):
        runtime = bare()
        runtime.on(signal, boom)
        seen = listen(runtime, "run.failed", lambda event: runtime.interrupted)
        with pytest.raises(Boom):
            runtime.fit(Regressor())
        assert seen == [True]

    def test_the_traceback_ends_in_the_users_code(self):
        module = Regressor()
        module.training_step = boom
        with pytest.raises(Boom) as caught:
            bare().fit(module)
        assert traceback.extract_tb(caught.tb)[-1].name == "boom"
        assert caught.value.__context__ is None


class TestCost:
    def test_a_signal_that_nobody_hears_makes_no_event(self, monkeypatch):
        monkeypatch.setattr(type(sw.Runtime().bus.signal("log")), "new_event", boom)
        runtime = validating()
        runtime.fit(Regressor())
        runtime.on("test_batch.ready", batch_idx)
        with pytest.raises(Boom):
            runtime.test(Regressor())

    @pytest.mark.parametrize(
        ("owner", "name"), [(inspect, "signature"), (torch.Tensor, "item"), (torch.nn.Module, "named_modules")]
    )
    def test_slow_calls_do_not_grow_with_the_batches(self, owner, name, monkeypatch):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))
        runtime = bare(gradient_clip_val=1.0)
        counts = listen(runtime, "train_batch.completed", lambda event: len(calls))
        runtime.fit(Scheduled(interval="step"))
        assert counts[0] > 0
        assert counts == counts[:1] * 4


def test_a_handler_that_wants_only_names_gets_no_event_unless_another_needs_one():
    runtime, heard, batches = sw.Runtime(max_epochs=1, limit_train_batches=1), [], []
    runtime.on("train_batch.*", heard.append, name_only=True)
    runtime.on("train_batch.processed", lambda event: batches.append(event.batch_idx))
    runtime.fit(Regressor())
    states = ["ready", "started", "processed", "completed"]
    assert [(each.name, each.machine, each.state) for each in heard] == [
        (f"train_batch.{state}", "train_batch", state) for state in states
    ]
    assert [isinstance(each, sw.events.Event) for each in heard] == [False, False, True, False]
    assert batches == [0]
