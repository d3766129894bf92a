import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import stepwell as sw
from tests.torch_versions import needs_fsdp_on_the_cpu

ROOT = Path(__file__).parents[2]
FIT = "fit -c run.yaml"

pytestmark = pytest.mark.usefixtures("project")


def last(version=0, root="."):
    return f"{root}/logs/version_{version}/checkpoints/last.ckpt"


def elsewhere(root):
    return f"--trainer.default_root_dir={root} --trainer.logger.save_dir={root}"


def assert_same_weights(first, second):
    first, second = (sw.load_checkpoint(each)["state_dict"] for each in (first, second))
    assert first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def launch(words, **variables):
    command = [sys.executable, "-m", "stepwell", *words.split()]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=200)


def test_the_same_command_continues_after_sigterm_and_ctrl_c(stepwell, monkeypatch):
    stepwell(FIT, elsewhere("unbroken"))
    ended = launch(FIT, SIGNAL="SIGTERM")
    assert ended.returncode == 143 and "same command again" in ended.stderr and "Traceback" not in ended.stderr
    assert "train_epoch 1 started" in stepwell("checkpoint show .pl_auto_save.ckpt")
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", "SIGINT")
        stepwell(FIT, elsewhere("second"), status=130)
    for root in (".", "second"):
        assert "Finished at step 9" in stepwell(FIT, elsewhere(root))
        assert_same_weights(last(root=root), last(root="unbroken"))
        assert os.listdir(f"{root}/logs") == ["version_0"]


def test_a_finished_run_says_so_until_its_limit_is_raised(stepwell):
    stepwell(FIT, "--trainer.max_epochs 2")
    written = Path(last()).read_bytes()
    assert "has finished, at step 6" in stepwell(FIT, "--trainer.max_epochs 2 --model.width 4")
    assert Path(last()).read_bytes() == written
    stepwell(FIT)
    assert os.listdir("logs") == ["version_0"]
    saved = [yaml.safe_load(Path("logs/version_0", name).read_text()) for name in ("config.yaml", "config.1.yaml")]
    assert [each["trainer"]["max_epochs"] for each in saved] == [2, 3]
    assert saved[0]["model"]["init_args"] == {"width": 4, "lr": 0.01, "name": "net"}
    assert "has finished, at step 9" in stepwell("fit -c logs/version_0/config.1.yaml")
    stepwell(FIT, elsewhere("unbroken"))
    assert_same_weights(last(), last(root="unbroken"))
    shutil.rmtree("logs")
    assert "Finished at step 9" in stepwell(FIT)


def test_a_run_that_stopped_early_is_finished(stepwell):
    stopping = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor age --trainer.callbacks.patience 1"
    assert "Finished at step 6" in stepwell(FIT, stopping)
    assert "has finished, at step 6" in stepwell(FIT, stopping)


def test_whatever_decides_the_weights_starts_another_experiment(stepwell):
    changes = ["--model.lr=0.01", "--model.lr=0.02", "--seed_everything=1", "--optimizer=Adam", "--data.batch_size=5"]
    for version, change in enumerate([*changes, "--trainer.gradient_clip_val=0.01"]):
        stepwell(FIT, "--trainer.max_epochs=1", change)
        assert sw.load_checkpoint(last(version))["global_step"] == 3
    assert len({sw.load_checkpoint(last(each))["state_dict"]["net.0.bias"][0].item() for each in range(6)}) == 6


def test_evaluations_take_the_best_checkpoint_or_say_why_not(stepwell):
    assert "Run `stepwell fit`" in stepwell("test -c run.yaml", status=2)
    assert "val_loss" in stepwell("test -c run.yaml --ckpt_path none")
    shutil.rmtree("logs")
    stepwell(FIT)
    best = os.path.abspath("logs/version_0/checkpoints/best.ckpt")
    assert f"Using {best}." in stepwell("validate -c run.yaml")
    assert "model.lr=0.01, not 0.5" in stepwell("test -c run.yaml --model.lr 0.5", status=2)
    assert "There is no checkpoint" in stepwell("test -c run.yaml --ckpt_path gone.ckpt", status=2)
    assert "data.batch_size=4, not 6" in stepwell("predict -c run.yaml --data.batch_size 6")

    sw.seed_everything(0)
    project = sys.modules["project"]
    net, data = project.Net().eval(), project.Data()
    net.load_state_dict(sw.load_checkpoint(best)["state_dict"])
    (saved,) = Path("logs").glob("*/predictions.pt")
    assert torch.equal(torch.load(saved)[0], net(data.points[:6]))

    # As a kill leaves it.
    (record,) = Path(".stepwell_runs").glob("*.json")
    record.write_text(re.sub(r'"best": ".*"', '"best": null', record.read_text()))
    assert f"Using {best}." in stepwell("test -c run.yaml")
    os.remove(best)
    assert "has no best checkpoint" in stepwell("test -c run.yaml", status=2)


def test_objects_within_objects_and_the_configs_own_optimizer(stepwell):
    Path("more.yaml").write_text(
        "model:\n  class_path: project.Composed\n  init_args:\n"
        "    block: {class_path: project.Block, init_args: {features: 5}}\n"
        "    shape: {depth: 2}\n    extra: {class_path: torch.nn.Dropout, init_args: {p: 0.25}}\n"
        "    optimizer: {class_path: torch.optim.RMSprop, init_args: {alpha: 0.5}}\n"
        "fit: {trainer: {max_epochs: 1}}\n"
    )
    printed = stepwell(FIT, "-c more.yaml --model.name 1.10")
    assert "out_features=5, bias=True), Shape(depth=2, flat=False), Dropout(p=0.25, inplace=False), (1, 2)" in printed
    assert "'lr': 0.01" in printed and "'name': '1.10'" in printed
    group = sw.load_checkpoint(last())["optimizer_states"][0]["param_groups"][0]
    assert (group["alpha"], group["lr"]) == (0.5, 0.01)  # RMSprop's own rate, not that of the default, Adam.
    assert "has finished" in stepwell("fit -c logs/version_0/config.yaml")

    own = "--optimizer SGD --optimizer.lr 0.5 --lr_scheduler ExponentialLR --lr_scheduler.gamma 0.5"
    stepwell(FIT, own, "--lr_scheduler.interval step --trainer.max_epochs 1")
    assert sw.load_checkpoint(last(1))["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5**4


def test_the_printed_config_reads_back_as_itself(stepwell):
    printed = stepwell(FIT, "--optimizer AdamW --trainer.max_time 10:00:00:00 --model.name 1e3 --print_config")
    assert yaml.safe_load(printed)["trainer"]["max_time"] == "10:00:00:00"
    Path("printed.yaml").write_text(printed)
    assert stepwell("fit --config printed.yaml --print_config") == printed
    for name in ("None", "${a}"):
        Path("printed.yaml").write_text(stepwell(FIT, "--print_config --model.name", name))
        assert f"name: '{name}'" in stepwell("fit --config printed.yaml --print_config")
    assert "--print_config" in stepwell("fit --help") and not Path("logs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trainr.max_epochs 1", "Did you mean 'trainer'?"),
        ("--max_epochs 1", "Did you mean 'trainer.max_epochs'?"),
        ("--trainer.max_epoch 1", "Did you mean 'max_epochs'?"),
        ("--trainer.max_epochs many", "max_epochs='many'"),
        ("--trainer.max_epochs", "has no value"),
        ("--model.widht 1", "Did you mean 'width'?"),
        ("--model.init_arg.width 1", "Did you mean 'init_args'?"),
        ("--model.width wide", "model.width: Expected a int"),
        ("--model project.Nett", "Did you mean 'Net'?"),
        ("--model projct.Net", "Did you mean 'project'?"),
        ("--trainer.callbacks.0.moniter x", "Did you mean 'monitor'?"),
        ("--trainer.callbacks+ EarlyStoping", "Did you mean 'EarlyStopping'?"),
        ("--model Composed --model.shape.dept 1", "Did you mean 'depth'?"),
        ("--model project.Composed --model.block project.Block --model.block.feature 1", "Did you mean 'features'?"),
        ("--optimizer Adam --optimizer.lr -1", "optimizer: Invalid learning rate"),
        ("--optimizer Adam --lr_scheduler StepLR", "needs step_size"),
        ("--lr_scheduler StepLR", "needs an optimizer"),
        ("--default_root_dir here", "Did you mean 'trainer.default_root_dir'?"),
        ("--lr 1", "Did you mean 'model.lr'?"),
        ("--seed 1", "Did you mean 'seed_everything'?"),
        ("--model.width 3 4", "A list is one word"),
        ("--model null", "No model was given"),
        ("--model Typed --model.norm torch.nn.LayerNorn", "Did you mean 'LayerNorm'?"),
        ("--model Typed --model.norm torch.nn.LayerNorm", "Give it as --model.norm.normalized_shape="),
        ("--model Typed --model.shares 3", "model.shares: Expected a dict. Got value: 3."),
        ("--optimizer Adam --lr_scheduler StepLR --lr_scheduler.intervall step", "Did you mean 'interval'?"),
        ("--trainer.default_root_dir run.yaml/runs", "run.yaml isn't a folder"),
        ("--trainer.logger.save_dir run.yaml", "run.yaml isn't a folder"),
        ("--trainer.callbacks.dirpath nosuchstore://runs", "can't be reached"),
        ("--ckpt_path nosuchstore://a.ckpt", "can't be reached"),
        ("--ckpt_path none", "none is for evaluations"),
        ("--config gone.yaml", "gone.yaml can't be read"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_way_out(stepwell, words, message):
    (line,) = stepwell(FIT, words, status=2).splitlines()
    assert message in line


def test_a_wrong_name_of_a_metric_is_a_mistake_in_the_config(stepwell):
    stopping = "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor agee"
    assert "Did you mean 'age'?" in stepwell(FIT, stopping, status=2)
    assert "--lr_scheduler.monitor=" in stepwell(FIT, "--optimizer SGD --lr_scheduler ReduceLROnPlateau", status=2)


def test_dataclasses_get_their_values_from_every_layer(stepwell):
    typed = "model:\n  class_path: project.Typed\n  init_args:\n"
    Path("a.yaml").write_text(typed + "    {maybe: {depth: 2}, shapes: [{depth: 3}], shares: {a: 1}}")
    Path("b.yaml").write_text(typed + "    {maybe: {flat: true}, shares: {b: 2}}")
    printed = stepwell(FIT, "-c a.yaml -c b.yaml --model.shape.flat true --model.lang no --trainer.fast_dev_run 1")
    assert (
        "Shape(depth=2, flat=True), Shape(depth=7, flat=True), [Shape(depth=3, flat=False)], {'b': 2.0}, no" in printed
    )


def test_sets_and_text_like_numbers_are_saved_the_same_way_in_every_process(stepwell):
    Path("a.yaml").write_text("model: {class_path: project.Typed, labels: [{text: '1e3'}], version: '007'}")
    for more, values in (("", "abcdefgh"), (" --model.values [z,y,x,w,v,u]", "uvwxyz")):
        saved = yaml.safe_load(stepwell(f"fit -c a.yaml --print_config{more}"))["model"]["init_args"]
        assert (saved["values"], saved["labels"], saved["version"]) == (list(values), [{"text": "1e3"}], "007")


def test_a_default_that_doesnt_fit_its_hint_is_left_to_the_class(stepwell):
    assert "rate:" not in stepwell("fit --model project.Typed --print_config").replace("refresh_rate:", "")
    assert "rate: 2" in stepwell("fit --model project.Typed --model.rate 2 --print_config")


def test_help_lists_a_classs_arguments_at_any_depth(stepwell):
    assert stepwell("fit --model.help project.Typed").splitlines()[:3] == [
        "project.Typed: Takes one of each.",
        "  --model.norm: Module | None = None",
        "      what follows 100% of the layers.",
    ]
    assert "--model.width: int = 4" in stepwell("fit --model.help project.Composed")
    assert "--trainer.callbacks.monitor: str (required)" in stepwell("fit --trainer.callbacks.help EarlyStopping")
    assert "--trainer.callbacks.0.save_last" in stepwell(FIT, "--trainer.callbacks.help")
    assert "--model.norm.eps" in stepwell(FIT, "--model Typed --model.norm.help torch.nn.LayerNorm")
    assert "needs a class" in stepwell("fit --model.help", status=2)
    assert "Did you mean 'model'?" in stepwell("fit --modle.help", status=2)


def test_a_stopped_run_says_how_to_go_on_and_may_change_how_its_data_is_loaded(stepwell, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        assert "Stopped at step 5, before its end. Run the same command again" in stepwell(FIT)
        assert "That run has not finished" in stepwell("test -c run.yaml")
    assert "Finished at step 9" in stepwell(FIT, "--data.pin_memory true")
    assert [each.parent.name for each in Path("logs").glob("*/checkpoints")] == ["version_0"]
    monkeypatch.setenv("STOP", "1")
    assert "again with --ckpt_path last" in stepwell(FIT, "--ckpt_path best")


def test_a_run_is_trained_by_one_process_at_a_time(stepwell):
    stepwell(FIT, "--trainer.max_epochs 1")
    (lock,) = Path(".stepwell_runs").glob("*.lock")
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert f"being trained already, by PID {os.getpid()}" in stepwell(FIT, status=2)
        other.kill()
    assert "Finished at step 9" in stepwell(FIT)


def test_a_finished_run_of_other_shapes_is_another_experiment(stepwell, monkeypatch):
    stepwell(FIT)
    monkeypatch.setattr(torch.nn, "Dropout", lambda rate: torch.nn.LayerNorm(4))
    assert "Finished at step 9" in stepwell(FIT)
    assert "net.1.weight" in sw.load_checkpoint(last(1))["state_dict"]


def test_a_newer_record_is_left_alone_and_a_damaged_one_is_made_again(stepwell):
    stepwell(FIT)
    (record,) = Path(".stepwell_runs").glob("*.json")
    written = json.loads(record.read_text())
    assert list(written) == ["format", "settings", "checkpoints", "best", "limits", "step", "shapes"]
    assert (written["format"], written["best"]) == (1, "logs/version_0/checkpoints/best.ckpt")
    record.write_text('{"format": 2}')
    assert "Upgrade Stepwell" in stepwell(FIT, status=2) and record.read_text() == '{"format": 2}'
    for damaged in ("", "[]", '{"format": 1, "settings": 3}'):
        record.write_text(damaged)
        stepwell(FIT)
        assert json.loads(record.read_text()) == written


def test_a_record_of_format_1_still_finds_its_run(stepwell):
    shutil.copytree(Path(__file__).with_name("format_1"), ".stepwell_runs")
    best = Path("logs/version_0/checkpoints/best.ckpt")
    best.parent.mkdir(parents=True)
    best.touch()
    assert f"has finished, at step 9. Its best checkpoint is {best.resolve()}" in stepwell(FIT)


def test_predictions_replace_only_predictions(stepwell):
    predict = "predict -c run.yaml --ckpt_path none --predictions"
    torch.save({}, "other.ckpt")
    for target in ("run.yaml", "other.ckpt", "run.yaml/out.pt", ".", "new/"):
        assert len(stepwell(predict, target, status=2).splitlines()) == 1
    for _ in range(2):
        stepwell(predict, "new/out.pt")
    assert len(torch.load("new/out.pt")) == 3


def test_the_users_own_exceptions_get_through(stepwell):
    with pytest.raises(ValueError, match="the user's own"):
        stepwell("fit --model project.Faulty")
    Path("needy.py").write_text("import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        stepwell("fit --model needy.Net")


def test_a_missing_extra_is_named(stepwell, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    assert "pip install 'stepwell[cli]'" in stepwell(FIT, status=2)


def test_files_as_people_save_them(stepwell):
    text, expected = Path("run.yaml").read_text(), stepwell(FIT, "--print_config")
    for data in (text.encode("utf-8-sig"), text.encode("utf-16"), text.replace("\n", "\r\n").encode()):
        Path("saved.yaml").write_bytes(data)
        assert stepwell("fit -c saved.yaml --print_config") == expected
    Path("empty.yaml").write_text("# nothing\n")
    assert stepwell(FIT, "-c empty.yaml --print_config") == expected
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    for bad, message in [
        (text + "data: other.Data\n", "line 13: 'data' was given already, in line 4"),
        (text.replace("  max_epochs", "\tmax_epochs"), "Indent with spaces"),
        (text.replace("trainer:", "trainers:"), "Did you mean 'trainer'?"),
        (bomb, "100,000 values"),
        ("model: &a [*a]", "100,000 values"),
        ("[" * 50 + "]" * 50, "40 levels"),
        ("[" * 5000, "line 1"),  # PyYAML's own limit comes first, in the releases that have one.
        (f"```yaml\n{text}```\n", "Remove the lines of ```"),
        (text.replace("model:", "model:\xc2\xa0"), "no-break space"),
        (text.replace("max_epochs: 3", "max_epochs = 3"), "colon and a space"),
        (text.replace("max_epochs: 3", "max_epochs:3"), "colon and a space"),
        (text + "  default_root_dir: ${oc.env:HOME}/runs\n", "line 13: ${oc.env:HOME}/runs would be taken as text"),
        (text + "  default_root_dir: None\n", "YAML spells it null"),
        (text.replace("{lr: 1e-2}", "{name: no}"), "Put it in quotes"),
        (text.replace("{lr: 1e-2}", "\n    width:"), "model.width is empty or null"),
        ("#" * 2_000_000, "too large"),
        ("model: !!python/name:os.getcwd", "python/name"),
        ("- model", "must hold keys"),
        ("# caf\xe9 \n", "Save it as UTF-8"),
    ]:
        Path("bad.yaml").write_bytes(bad.encode("latin-1"))
        assert message in stepwell("fit -c bad.yaml", status=2)


def test_the_manual_works_as_it_is_written(stepwell):
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    Path("project.py").write_text(dict(blocks)["python"])
    Path("run.yaml").write_text(dict(blocks)["yaml"])
    for line in (line for language, code in blocks if language == "sh" for line in code.splitlines()):
        stepwell(*shlex.split(line, comments=True)[1:], status=int(" diff " in line))
    assert len(torch.load("out.pt")) == 1 and Path("line.safetensors").exists()


def test_the_example_trains_and_tests(stepwell):
    for name in ("digits.py", "digits.yaml"):
        shutil.copy(ROOT / "examples" / name, name)
    small = "-c digits.yaml --trainer.max_epochs 1 --model.width 2 --trainer.logger false"
    try:
        stepwell("fit", small)
        assert "test_accuracy" in stepwell("test", small)
    finally:
        sys.modules.pop("digits", None)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", pytest.param("fsdp", marks=needs_fsdp_on_the_cpu)])
def test_several_ranks_continue_and_predict(stepwell, strategy):
    ranks = f"-c run.yaml --trainer.strategy {strategy} --trainer.devices 2 --trainer.accelerator cpu"
    ranks += " --data.batch_size 2 --optimizer Adam"
    ended = launch(f"fit {ranks}", SIGNAL="SIGTERM")
    assert ended.returncode == 143, ended.stderr
    assert re.search(r"ranks +2", stepwell("checkpoint show .pl_auto_save.ckpt"))
    stepwell("checkpoint export .pl_auto_save.ckpt out.safetensors")
    for words in (f"fit {ranks}", f"fit {ranks} {elsewhere('unbroken')}", f"predict {ranks} --predictions out.pt"):
        ended = launch(words)
        assert ended.returncode == 0, ended.stderr
    assert_same_weights(last(), last(root="unbroken"))
    assert [each.name for each in Path("logs/version_0").glob("config*")] == ["config.yaml"]
    assert [len(torch.load(f"out.rank{rank}.pt")) for rank in range(2)] == [3, 3]
    assert "has finished" in stepwell(f"fit {ranks}")


@pytest.mark.slow
def test_a_config_that_lightning_printed_runs_as_it_is(stepwell):
    source = Path("project.py").read_text().replace("import stepwell as sw", "import lightning as sw")
    source = source.replace("sw.Module", "sw.LightningModule").replace("sw.DataModule", "sw.LightningDataModule")
    Path("project.py").write_text(source)
    words = "fit --model project.Net --data project.Data --trainer.max_epochs 2 --trainer.callbacks+ ModelCheckpoint"
    words += " --trainer.logger CSVLogger --trainer.logger.save_dir logs --trainer.strategy DDPStrategy"
    words += " --trainer.devices 1 --optimizer Adam --lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val_loss"
    script = "from lightning.pytorch.cli import LightningCLI; LightningCLI()"
    Path("theirs.py").write_text(script)
    command = [sys.executable, "theirs.py", *words.split(), "--print_config"]
    Path("theirs.yaml").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "Finished at step 6" in stepwell("fit -c theirs.yaml")
    assert "has finished" in stepwell("fit -c theirs.yaml")
    assert "val_loss" in stepwell("test -c theirs.yaml")


@pytest.mark.parametrize("parts", ["optimizer_settings", "[optimizers,data]", "{lr_schedulers: two}"])
def test_a_config_takes_a_run_on_with_a_new_rate(stepwell, parts):
    stepwell(FIT)
    Path("slower.yaml").write_text(f"trainer: {{reset_on_resume: {parts}, resume: strict, max_epochs: 4}}")
    stepwell(FIT, f"-c slower.yaml --model.lr=1e-4 --ckpt_path={last()}")
    stepwell(FIT, "-c slower.yaml --model.lr=1e-4 --trainer.max_epochs=5")
    saved = max(map(sw.load_checkpoint, Path().glob("logs/*/checkpoints/last*.ckpt")), key=lambda each: each["epoch"])
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 1e-4 and saved["global_step"] == 15
