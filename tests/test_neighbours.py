"""The examples that work with other people's tools, each with the real tool."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.core.parts import assert_same_bits
from tests.models import Boom, fail_at
from tests.test_examples import EXAMPLES, example, figure


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1"):
        yield


def start(name, flags):
    command = [sys.executable, "-u", EXAMPLES / f"{name}.py", *flags.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(name, flags):
    with start(name, flags) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_distilgpt2_is_interrupted_and_ends_with_the_bits_of_an_unbroken_run(request, tmp_path):
    from safetensors.torch import load_file

    request.addfinalizer(lambda: shutil.rmtree(tmp_path / "runs", ignore_errors=True))  # Some gigabytes.
    size = "--steps=8 --context=32 --batch-size=2"
    with start("finetune_gpt2", size) as process:
        assert any(line.startswith("step 2:") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        interrupted = process.stdout.read()
    assert process.returncode == 130, interrupted
    resumed, unbroken = output_of("finetune_gpt2", size), output_of("finetune_gpt2", f"{size} --root=runs/unbroken")
    assert re.search(r"Continuing from .*step [2-7]\.", resumed) and "UserWarning" not in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert figure("# after", resumed) < figure("# before", resumed)
    assert_same_bits(*(load_file(f"runs/{root}/tuned/model.safetensors") for root in ("gpt2", "unbroken")))
    weights = torch.load("runs/gpt2/.pl_auto_save.ckpt", mmap=True)["state_dict"]
    assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()


@pytest.mark.slow
def test_mlflow_gets_one_run_without_gaps_or_repeats_across_a_resume():
    from mlflow import MlflowClient

    def only_run(root):
        client = MlflowClient(f"sqlite:///{Path(root, 'mlflow.db').resolve()}")
        (run,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
        histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
        return run, {key: sorted((each.step, each.value) for each in history) for key, history in histories.items()}

    build = example("mlflow_tracking").build
    trainer, arguments = build("unbroken", 3)
    trainer.fit(*arguments)
    trainer, arguments = build("broken", 3)
    with pytest.raises(Boom):
        fail_at(trainer, 35).fit(*arguments)
    failed, _ = only_run("broken")
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        output = output_of("mlflow_tracking", "--epochs=3 --root=broken")
    run, history = only_run("broken")
    assert (failed.info.status, run.info.status) == ("FAILED", "FINISHED")
    assert failed.info.run_id == run.info.run_id and run.info.run_id in output
    assert (run.data.params["optimizer"], run.data.params["lr"]) == ("AdamW", "0.01")
    assert [step for step, _ in history["train_loss"]] == [9, 19, 29, 39, 49, 59]
    assert history == only_run("unbroken")[1] and run.data.metrics["val_accuracy"] > 0.85


def test_optuna_prunes_trials_early_and_they_leave_no_auto_save_and_no_complaint(caplog, recwarn):
    with caplog.at_level(logging.INFO, "stepwell"):
        study = example("optuna_search").search(6, 3, logger=False, enable_checkpointing=False, auto_save=True)
    epochs = {"PRUNED": set(), "COMPLETE": set()}
    for trial in study.trials:
        epochs[trial.state.name].add(len(trial.intermediate_values))
    assert epochs["COMPLETE"] == {3} and epochs["PRUNED"] and max(epochs["PRUNED"]) < 3
    assert study.best_value > 0.8
    assert os.listdir() == []
    assert [each.getMessage() for each in caplog.records if each.name == "stepwell"] == ["The seed is 0."]
    assert not [each for each in recwarn if issubclass(each.category, UserWarning)]


def test_the_optuna_example_reports_its_best_trial(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["optuna_search", "--trials=1", "--epochs=2"])
    example("optuna_search").main()
    assert figure("best accuracy #", capsys.readouterr().out) > 0.5 and os.listdir() == []


def test_the_notebook_is_stored_without_outputs():
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_the_notebook_runs_and_a_background_run_keeps_to_its_cell(monkeypatch, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook, messages = nbformat.read(EXAMPLES / "notebook.ipynb", 4), []

    def overhear(notebook):
        """nbclient drops what comes for an earlier cell, where a browser shows it."""
        receive = client.kc.iopub_channel.get_msg

        async def get_msg(*args, **kwargs):
            messages.append(await receive(*args, **kwargs))
            return messages[-1]

        client.kc.iopub_channel.get_msg = get_msg

    client = NotebookClient(notebook, timeout=200, on_notebook_start=overhear)
    client.execute()
    nbformat.write(notebook, "executed.ipynb")
    _, in_a_cell, starting, *later = (cell for cell in notebook.cells if cell.cell_type == "code")
    for cell, last in ((in_a_cell, "Epoch 2"), (starting, "Epoch 199")):
        (shown,) = (each.data for each in cell.outputs if each.output_type == "display_data")
        assert shown["text/plain"].startswith(f"{last}: 45/45") and "val_accuracy=" in shown["text/html"]
    assert starting.outputs[-1].data["text/plain"] == "('paused', 10)"
    assert [len(cell.outputs) for cell in later] == [0, 1, 1]
    assert figure("finished: validation accuracy #", later[-1].outputs[0].text) > 0.93

    (request,) = (each["parent_header"] for each in messages if each["content"].get("code") == starting.source)
    own = [each["content"] for each in messages if each["parent_header"] == request]
    assert re.findall(r"after (\d+) epochs", "".join(each.get("text", "") for each in own)) == ["100", "200"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_lora_on_a_stream_is_preempted_and_exports_the_adapter_of_an_unbroken_run():
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    size = "--tokens=700 --context=24 --batch-size=2"
    with start("lora", size) as process:
        assert any(line.startswith("step 2:") for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        preempted = process.stdout.read()
    assert process.returncode != 0, preempted
    assert os.path.getsize("runs/lora/.pl_auto_save.ckpt") < 5e6  # The model has 330 MB.
    resumed, unbroken = output_of("lora", size), output_of("lora", f"{size} --root=runs/unbroken")
    assert re.search(r"Continuing from .*step [2-7]\.", resumed) and "UserWarning" not in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert 700 <= int(re.search(r"(\d+) tokens in", resumed)[1]) < 700 + 4 * 24
    assert_same_bits(*(load_file(f"runs/{root}/adapter/adapter_model.safetensors") for root in ("lora", "unbroken")))

    lora = example("lora")
    tokenizer = AutoTokenizer.from_pretrained(lora.NAME, pad_token="<|endoftext|>")
    held_out = lora.collate(tokenizer, 24, lora.paragraphs()[1])
    with torch.no_grad():
        before, after = (
            lora.step(AutoModelForCausalLM.from_pretrained(name), held_out)["loss"].item()
            for name in (lora.NAME, "runs/lora/adapter")
        )
    assert after == pytest.approx(figure("loss #", resumed), abs=1e-3) and after < before
