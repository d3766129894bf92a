import logging
import math
import os
import pickle
import shutil
import uuid
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.callbacks.helpers import Scored, fail_at, names, trainer, weights
from tests.models import Boom, Regressor

NAN, INF = math.nan, math.inf


def fit(scores, *, flags=None, **options):
    saver = ModelCheckpoint("out", **{"filename": "{epoch}", "monitor": "score", **options})
    trainer(saver, max_epochs=len(scores), **(flags or {})).fit(Scored(scores))
    return saver


def files(*epochs):
    return [f"epoch={epoch}.ckpt" for epoch in epochs]


def test_the_default_keeps_the_latest_in_the_log_folder_under_zero_based_indices():
    run = trainer(max_steps=2, enable_checkpointing=True, logger=CSVLogger("logs"))
    run.fit(module := Regressor())
    folder = Path(run.log_dir, "checkpoints").resolve()
    assert names(folder) == ["epoch=0-step=1.ckpt"]
    assert run.checkpoint_callback.best_model_path == str(folder / "epoch=0-step=1.ckpt")
    assert weights(run.checkpoint_callback.best_model_path) == weights(module)


@pytest.mark.parametrize(
    ("scores", "options", "kept", "best"),
    [
        ([3, 1, 2, 4], {}, [1], 1),
        ([3, 1, 2, 4], {"mode": "max", "save_top_k": 2}, [0, 3], 3),
        ([3, 1, 2, 4], {"save_top_k": -1}, [0, 1, 2, 3], 1),
        ([3, 1, 2, 4], {"every_n_epochs": 2, "save_top_k": -1}, [1, 3], 1),
        ([1, 1, 1], {}, [0], 0),
        ([2, 2, 1], {"save_top_k": 2}, [0, 2], 2),
        ([NAN, 5, NAN, -INF], {}, [1], 1),
        ([INF, NAN, -5, INF], {"mode": "max", "save_top_k": 2}, [2], 2),
        ([NAN, 5, -INF], {"save_top_k": -1}, [0, 1, 2], 1),
    ],
)
def test_the_best_finite_scores_are_kept_and_a_tie_keeps_the_earlier(scores, options, kept, best):
    saver = fit(scores, **options)
    assert names("out") == files(*kept)
    assert Path(saver.best_model_path).name == f"epoch={best}.ckpt"
    assert saver.best_model_score == scores[best]
    ranked = {f"epoch={epoch}.ckpt": scores[epoch] for epoch in kept if math.isfinite(scores[epoch])}
    assert {Path(path).name: score for path, score in saver.best_k_models.items()} == ranked


def test_the_worst_kept_and_the_latest_score_can_be_read_and_the_callback_pickles():
    saver = pickle.loads(pickle.dumps(fit([3, 1, 2, 4], save_top_k=2)))
    assert (Path(saver.kth_best_model_path).name, saver.kth_value, saver.current_score) == ("epoch=2.ckpt", 2, 4)


def test_last_has_the_final_weights_even_when_nothing_else_is_kept():
    saver = ModelCheckpoint("out", save_top_k=0, save_last=True, every_n_train_steps=3)
    trainer(saver, max_epochs=2).fit(module := Regressor())
    assert names("out") == ["last.ckpt"]
    assert (saver.best_model_path, weights(saver.last_model_path)) == ("", weights(module))


def test_weights_only_files_hold_no_training_state():
    saved = sw.load_checkpoint(fit([1], save_weights_only=True).best_model_path)
    assert "state_dict" in saved
    assert not {"optimizer_states", "callbacks"} & saved.keys()


@pytest.mark.parametrize(
    ("options", "flags", "steps"),
    [
        ({"every_n_train_steps": 3}, {}, [2, 5]),
        ({"every_n_train_steps": 2}, {"accumulate_grad_batches": 2}, [1, 3]),
        ({"train_time_interval": timedelta()}, {"limit_train_batches": 2}, [0, 1, 2, 3]),
        ({"train_time_interval": timedelta(hours=1)}, {}, []),
        ({}, {"val_check_interval": 2}, [1, 3, 5, 7]),
        ({}, {"val_check_interval": 3}, [2, 6]),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 3}, [3, 7]),
        ({}, {"check_val_every_n_epoch": 2}, [7]),
        ({}, {"limit_val_batches": 0}, [3, 7]),
        ({"save_on_train_epoch_end": False}, {"limit_val_batches": 0}, []),
        ({"every_n_epochs": 0}, {}, []),
        ({}, {"fast_dev_run": 2}, []),
    ],
)
def test_it_saves_when_its_options_say(options, flags, steps):
    trainer(ModelCheckpoint("out", "{step}", save_top_k=-1, **options), max_epochs=2, **flags).fit(Regressor())
    assert names("out") == [f"step={step}.ckpt" for step in steps]


def test_nothing_is_saved_outside_fit():
    trainer(ModelCheckpoint("out", save_last=True)).validate(Regressor(), verbose=False)
    assert names("out") == []


def test_the_default_one_rolls_one_file_through_a_long_epoch(monkeypatch):
    assert ModelCheckpoint.LONGEST_GAP.total_seconds() == 30 * 60
    monkeypatch.setattr(ModelCheckpoint, "LONGEST_GAP", timedelta())
    run, seen = trainer(max_epochs=1, enable_checkpointing=True), []

    @run.on("train_batch.completed", order=sw.Order.REPORT)
    def look(event):
        run.checkpoint_connector.wait()
        seen.append(names("checkpoints"))

    run.fit(Regressor())
    assert seen == [[f"epoch=0-step={step}.ckpt"] for step in range(4)]
    assert names("checkpoints") == ["epoch=0-step=3.ckpt"]
    saved = sw.load_checkpoint(run.checkpoint_callback.best_model_path)
    assert saved["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"] == 1


def test_a_file_counts_its_epoch_as_completed_with_the_schedulers_stepped():
    class Scheduled(Scored):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedulers = torch.optim.lr_scheduler
            plateau = {"scheduler": schedulers.ReduceLROnPlateau(optimizer), "monitor": "score"}
            return [optimizer], [schedulers.StepLR(optimizer, 1), plateau]

    trainer(saver := ModelCheckpoint("out"), max_epochs=1).fit(Scheduled())
    saved = sw.load_checkpoint(saver.best_model_path)
    assert saved["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"] == 1
    assert [each["last_epoch"] for each in saved["lr_schedulers"]] == [1, 1]
    assert saved["callbacks"][saver.state_key]["best_model_path"] == saver.best_model_path


def test_a_file_in_mid_epoch_counts_its_batch_as_completed():
    trainer(saver := ModelCheckpoint("out", every_n_train_steps=3), max_epochs=1).fit(Regressor())
    batches = sw.load_checkpoint(saver.best_model_path)["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    assert set(batches["total"].values()) == {3}


def test_weights_after_the_last_validation_do_not_inherit_its_score():
    saver = ModelCheckpoint("out", "{step}", monitor="score", save_top_k=2)
    trainer(saver, max_steps=6).fit(Scored([1, 0]))
    assert names("out") == ["step=3.ckpt"]


def test_a_monitor_that_is_never_logged_is_an_error_that_lists_what_is():
    with pytest.raises(sw.MisconfigurationException, match=r"'scor'.*\['epoch', 'score', 'step'\]"):
        fit([1], monitor="scor")


def test_with_all_kept_that_is_only_a_warning():
    with pytest.warns(UserWarning, match="'scor'"):
        fit([1, 2], monitor="scor", save_top_k=-1)
    assert names("out") == files(0, 1)


def test_a_monitor_may_wait_for_the_first_validation():
    assert fit([2, 1], every_n_train_steps=3).best_model_score == 1


def test_verbose_says_what_was_decided(caplog):
    with caplog.at_level(logging.INFO, "stepwell"):
        fit([1, 2], verbose=True)
    assert "'score' is 1, saving" in caplog.text
    assert "'score' is 2, not among the best" in caplog.text


@pytest.mark.parametrize(
    ("metric", "template", "expected"),
    [
        ("val/loss", "{val/loss:.2f}", "val_loss=0.50.ckpt"),
        ("../../x", "{../../x}", "_._.._x=0.5.ckpt"),
        ("a::b", "{a::b}-{a::b:.2f}", "a__b=0.5-a__b=0.50.ckpt"),
        ("top 1.é[0]", "{top 1.é[0]:.0%}", "top 1.é_0_=50%.ckpt"),
        ("score", "..", "_..ckpt"),
        ("score", "{epoch:03d}{{x}}{score:d}{unknown}", "epoch=000{x}score=0unknown=0.ckpt"),
    ],
)
def test_any_name_gives_one_file_inside_dirpath(metric, template, expected):
    trainer(ModelCheckpoint("out", template, monitor=metric), max_epochs=1).fit(Scored([0.5], metric))
    assert (names("."), names("out")) == (["out"], [expected])


def test_a_name_too_long_for_the_file_system_is_shortened_but_stays_distinct():
    trainer(
        ModelCheckpoint("out", "é" * 300 + "{epoch}", save_top_k=-1, enable_version_counter=False), max_epochs=2
    ).fit(Regressor())
    assert len(names("out")) == 2


def test_names_can_be_styled():
    class Styled(ModelCheckpoint):
        CHECKPOINT_JOIN_CHAR, CHECKPOINT_EQUALS_CHAR, CHECKPOINT_NAME_LAST, FILE_EXTENSION = "_", "", "end", ".pt"

    trainer(Styled("out", save_last=True), max_epochs=1).fit(Regressor())
    assert names("out") == ["end.pt", "epoch0_step3.pt"]
    bare = ModelCheckpoint(filename="e{epoch}", auto_insert_metric_name=False)
    assert bare.format_checkpoint_name({"epoch": 4}, ver=2) == "e4-v2.ckpt"


@pytest.mark.parametrize(
    "options",
    [
        *({"filename": name} for name in ("../{epoch}", "/tmp/x", "a\\b", "{epoch", "{}", " ", 3)),
        {"mode": "best"},
        {"save_top_k": -2},
        {"save_top_k": 2},
        {"monitor": 3},
        {"dirpath": 3},
        {"save_last": "yes"},
        {"every_n_epochs": -1},
        {"train_time_interval": 60},
        {"every_n_epochs": 1, "every_n_train_steps": 1},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(options))):
        ModelCheckpoint(**options)


@pytest.mark.parametrize("same_object", [False, True])
def test_a_second_run_leaves_the_files_of_the_first(same_object):
    first = fit([2, 1], save_last=True)
    before = {name: Path("out", name).read_bytes() for name in names("out")}
    second = first if same_object else ModelCheckpoint("out", "{epoch}", "score", save_last=True)
    trainer(second, max_epochs=3).fit(Scored([9, 8, 7]))
    assert names("out") == [*files(1, 2), "last-v1.ckpt", "last.ckpt"]
    assert {name: Path("out", name).read_bytes() for name in before} == before


@pytest.mark.parametrize(("counter", "expected"), [(True, ["best-v1.ckpt", "best.ckpt"]), (False, ["best.ckpt"])])
def test_a_fixed_name_is_reused_within_a_run_and_across_runs_only_if_asked(counter, expected):
    for _ in range(2):
        saver = fit([3, 2, 1], filename="best", enable_version_counter=counter)
    assert names("out") == expected
    assert sw.load_checkpoint(saver.best_model_path)["global_step"] == 12


def test_it_writes_and_prunes_through_fsspec():
    folder = f"memory://{uuid.uuid4().hex}"
    saver = ModelCheckpoint(folder, "{epoch}", "score")
    trainer(saver, max_epochs=3).fit(Scored([2, 1, 3]))
    memory = fsspec.filesystem("memory")
    assert [os.path.basename(path) for path in memory.ls(folder, detail=False)] == files(1)
    assert sw.load_checkpoint(saver.best_model_path)["global_step"] == 8
    memory.rm(folder, recursive=True)


def test_a_save_that_raises_keeps_the_earlier_file_and_state():
    saver = ModelCheckpoint("out", "{epoch}", "score")
    with pytest.raises(Boom):
        fail_at(trainer(saver, max_epochs=2), "checkpoint.processed", 2).fit(Scored([2, 1]))
    assert (names("out"), saver.best_model_score) == (files(0), 2)
    trainer(again := ModelCheckpoint("out", "{epoch}", "score"), max_epochs=2).fit(Scored([2, 1]), ckpt_path="auto")
    assert (names("out"), again.best_model_score) == (files(1), 1)


SCORES = [5, 3, 4, 1, 6, 2]


def ranking(folder, **flags):
    saver = ModelCheckpoint(folder, "{step}", "score", save_top_k=2, save_last=True)
    return trainer(saver, max_epochs=3, val_check_interval=2, **flags)


@pytest.mark.parametrize("order", [sw.Order.USER, sw.Order.REPORT])
@pytest.mark.parametrize(
    ("signal", "count"),
    [
        ("validation.completed", 3),
        ("validation.completed", 4),
        ("train_epoch.completed", 2),
        ("forward.started", 18),
        ("checkpoint.completed", 1),
        ("checkpoint.completed", 2),
        ("checkpoint.ready", 2),
    ],
)
def test_a_resumed_run_ends_with_the_files_of_an_unbroken_one(signal, count, order):
    ranking("whole").fit(Scored(SCORES, every=2))
    with pytest.raises(Boom):
        fail_at(ranking("out"), signal, count, order=order).fit(Scored(SCORES, every=2))
    ranking("out").fit(Scored(SCORES, every=2), ckpt_path=".pl_auto_save.ckpt")
    assert names("out") == names("whole") == ["last.ckpt", "step=11.ckpt", "step=7.ckpt"]
    assert [weights(f"out/{name}") for name in names("out")] == [weights(f"whole/{name}") for name in names("out")]


def test_a_resume_finishes_a_prune_that_was_cut_off():
    class Killed(ModelCheckpoint):
        state_key = ModelCheckpoint(monitor="score").state_key

        def _remove_checkpoint(self, trainer, filepath):
            pass

    trainer(Killed("out", "{epoch}", "score"), max_epochs=2).fit(Scored([2, 1]))
    assert names("out") == files(0, 1)
    trainer(ModelCheckpoint("out", "{epoch}", "score"), max_epochs=3).fit(Scored([2, 1, 3]), ckpt_path="last")
    assert names("out") == files(1)


def test_but_not_if_another_run_has_taken_that_name_since():
    fit([2, 1])
    fit([7])
    trainer(ModelCheckpoint("out", "{epoch}", "score"), max_epochs=3).fit(
        Scored([2, 1, 3]), ckpt_path="out/epoch=1.ckpt"
    )
    assert names("out") == files(0, 1)


def test_the_file_that_was_named_to_resume_from_is_not_pruned():
    fit([2])
    trainer(ModelCheckpoint("out", "{epoch}", "score"), max_epochs=3).fit(
        Scored([2, 1, 0]), ckpt_path="out/epoch=0.ckpt"
    )
    assert names("out") == files(0, 2)


def test_a_resume_into_another_folder_leaves_the_first_alone():
    fit([2], save_last=True)
    saver = ModelCheckpoint("fork", "{epoch}", "score", save_last=True)
    trainer(saver, max_epochs=2).fit(Scored([2, 1]), ckpt_path="out/last.ckpt")
    assert (names("out"), names("fork")) == ([*files(0), "last.ckpt"], [*files(1), "last.ckpt"])
    assert sw.load_checkpoint("out/last.ckpt")["global_step"] == 4


def test_a_best_file_that_is_gone_blocks_no_other():
    shutil.move(fit([1]).best_model_path, "moved.ckpt")
    trainer(saver := ModelCheckpoint("out", "{epoch}", "score"), max_epochs=2).fit(
        Scored([1, 5]), ckpt_path="moved.ckpt"
    )
    assert (names("out"), saver.best_model_score) == (files(1), 5)


@pytest.mark.parametrize("wanted", ["last", "auto"])
def test_a_resume_finds_an_earlier_log_version_and_keeps_its_best(wanted):
    def run(epochs, version, **options):
        saver = ModelCheckpoint(monitor="score", save_last=True)
        run = trainer(saver, max_epochs=epochs, logger=CSVLogger("logs", version=version))
        run.fit(module := Scored([2, 1, 3, 4]), **options)
        return saver, module

    first, _ = run(3, 0)
    second, module = run(4, 1, ckpt_path=wanted)
    assert second.best_model_path == first.best_model_path
    assert sw.load_checkpoint(second.best_model_path)["global_step"] == 8
    assert weights(second.last_model_path) == weights(module)


def in_new_version(epochs, ckpt_path, version=None):
    run = trainer(ModelCheckpoint(save_last=True), max_epochs=epochs, logger=CSVLogger("logs", "", version))
    run.fit(Regressor(), ckpt_path=ckpt_path)
    return sorted(f"{path.parts[1]}/{path.name}" for path in Path("logs").rglob("*.ckpt"))


def test_a_run_that_continues_stays_in_its_log_version():
    in_new_version(1, "auto")
    in_new_version(2, "last")
    assert in_new_version(3, "auto") == ["version_0/epoch=2-step=11.ckpt", "version_0/last.ckpt"]
    assert names("logs") == ["version_0"]


def test_a_run_that_continues_in_new_log_versions_leaves_no_trail_of_files():
    in_new_version(1, "auto", 0)
    in_new_version(2, "auto", 1)
    assert in_new_version(3, "auto", 2) == ["version_2/epoch=2-step=11.ckpt", "version_2/last.ckpt"]


def test_a_run_that_is_branched_from_a_named_file_leaves_the_files_of_the_other():
    first = in_new_version(1, None)
    branch = ["version_1/epoch=1-step=7.ckpt", "version_1/last.ckpt"]
    assert in_new_version(2, "logs/version_0/checkpoints/last.ckpt") == first + branch
