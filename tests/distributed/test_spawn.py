"""Runs that the test's own process hands to workers. Forking is quick, and all but the start is the same."""

import fcntl
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Or every forked worker would import it for its optimizer.
from torch import nn

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.distributed.job import Net, bits
from tests.distributed.ranks import results_of, run_ranks
from tests.models import Boom, Regressor, quiet_trainer


def forking(strategy="ddp_fork", **flags):
    return quiet_trainer(accelerator="cpu", devices=2, strategy=strategy, **flags)


def note(event):
    with open("heard", "a") as file:
        print(event.name, event.trainer.global_rank, sw.rank_zero_only(lambda: "first", "later")(), file=file)


def heard():
    return sorted(Path("heard").read_text().splitlines())


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


class Validated(Regressor):
    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = nn.Linear(2, 2)

    def forward(self, inputs):
        return self.head(self.layer(inputs))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    def configure_callbacks(self):
        return ModelCheckpoint(monitor="val_loss")


def fit_twice(strategy):
    torch.manual_seed(0)
    stopping = EarlyStopping("val_loss", patience=9)
    module, trainer = Validated(), forking(strategy, callbacks=stopping, logger=CSVLogger(strategy))
    for epochs in (2, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module)
    best = trainer.checkpoint_callback.best_model_path
    seen = [bits(module), trainer.global_step, trainer.current_epoch, trainer.callback_metrics, stopping.best_score]
    trainer.save_checkpoint(f"{strategy}.ckpt")
    seen += [Path(best).relative_to(Path(strategy).absolute()), os.path.exists(best), trainer.state.status]
    return [*seen, trainer.validate(module, ckpt_path="best"), trainer.callback_metrics, bits(module)]


def test_the_caller_ends_up_as_rank_zero_of_ddp_does():
    environment, threads = dict(os.environ), threading.active_count()
    assert fit_twice("ddp_fork") == results_of(fit_twice, 2, "ddp")[0]
    assert (dict(os.environ), threading.active_count()) == (environment, threads)
    assert sorted(os.listdir()) == ["ddp", "ddp.ckpt", "ddp_fork", "ddp_fork.ckpt"]
    assert os.listdir("ddp_fork/lightning_logs") == ["version_0"]
    ours, theirs = (torch.load(f"{name}.ckpt") for name in ("ddp_fork", "ddp"))
    torch.testing.assert_close(
        ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"], rtol=0, atol=0
    )
    assert ours["lr_schedulers"] == theirs["lr_schedulers"]


def test_spawned_workers_train_and_each_signal_is_heard_once_on_each_rank():
    module, trainer = Regressor(), forking("ddp_spawn")
    weight, before = module.layer.weight, bits(module)
    trainer.on("run.*", note)
    trainer.fit(module)
    assert module.layer.weight is weight is trainer.optimizers[0].param_groups[0]["params"][0]
    assert bits(module) != before and trainer.global_step == 4
    states = ("completed", "processed", "ready", "started")
    assert heard() == [f"run.{state} {rank}" for state in states for rank in ("0 first", "1 later")]


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("signal_name", "fail", "kind", "message"),
    [
        ("backward.ready", raising(Boom("only here")), Boom, "only here"),
        ("run.ready", raising(Unpicklable(1, 2)), RuntimeError, "Unpicklable: 1 and 2"),
        ("backward.ready", lambda: os.kill(os.getpid(), 9), sw.DeadlockDetectedException, "1 was killed by SIGKILL"),
    ],
)
def test_a_workers_failure_is_raised_in_the_caller(signal_name, fail, kind, message):
    trainer = forking()
    trainer.on("run.ready", lambda _: Path(f"pid.{os.getpid()}").touch(), order=0)
    trainer.on(signal_name, lambda event: event.trainer.global_rank == 1 and fail())
    with pytest.raises(kind, match=message):
        trainer.fit(Regressor())
    pids = [path.suffix[1:] for path in Path().glob("pid.*")]
    assert trainer.interrupted and pids and not any(map(is_alive, pids))


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(sw.MisconfigurationException, match="return_predictions=True"):
        forking().predict(Regressor(), return_predictions=True)
    module = Regressor()
    module.lock = threading.Lock()
    with pytest.raises(sw.MisconfigurationException, match="the module's attribute 'lock' can't be pickled"):
        forking("ddp_spawn").fit(module)
    trainer = forking("ddp_spawn")
    trainer.on("train.started", lambda _: None)
    with pytest.raises(sw.MisconfigurationException, match=r"the handler .*lambda.* of 'train.started'"):
        trainer.fit(Regressor())
    assert os.listdir() == []


def fit_net(root, interrupt=None):
    torch.manual_seed(0)
    module, trainer = Net(), forking(default_root_dir=root, resume="strict")

    @trainer.on("train_batch.started", when=lambda _: interrupt and trainer.global_step == 3)
    def wait_for_the_caller(event):
        if trainer.is_global_zero:
            interrupt()
        while trainer.suspension is None:
            time.sleep(0.01)

    trainer.fit(module, ckpt_path="auto")
    return bits(module)


def test_signals_to_the_caller_save_once_and_the_run_resumes_exactly():
    unbroken, caller = fit_net("unbroken"), os.getpid()
    for number, kind in [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]:
        with pytest.raises(kind):
            fit_net(number.name, lambda number=number: os.kill(caller, number))
        assert len(os.listdir(f"{number.name}/.pl_auto_save.ckpt")) == 2
        assert fit_net(number.name) == unbroken


def test_a_second_ctrl_c_interrupts_the_workers_step():
    trainer, caller = forking(), os.getpid()

    @trainer.on("train_batch.started", when=lambda _: trainer.global_step == 1)
    def hang(event):
        if trainer.is_global_zero:
            os.kill(caller, signal.SIGINT)
            while trainer.suspension is None:
                time.sleep(0.01)
            os.kill(caller, signal.SIGINT)
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Regressor())
    assert trainer.global_step == 1


def test_a_handle_stops_the_workers():
    trainer = forking(max_epochs=-1)
    run = trainer.start(Regressor())
    run.stop()
    assert run.wait(60) is None and run.status == "stopped"


def be_killed_while_waiting():
    trainer, caller = forking(), os.getpid()

    @trainer.on("train.ready")
    def outstay(event):
        with open("held", "a") as held:
            fcntl.flock(held, fcntl.LOCK_SH)
            trainer.strategy.barrier()
            if trainer.is_global_zero:
                os.kill(caller, signal.SIGKILL)
            time.sleep(600)

    trainer.fit(Regressor())


@pytest.mark.timeout(120)
def test_workers_end_with_a_caller_that_is_killed():
    assert run_ranks(be_killed_while_waiting, 1)[0].kind == "killed"
    with open("held") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # Returns once no worker lives to hold it.


def fork_on_a_node(port):
    node = os.environ.pop("RANK")
    os.environ.update(NODE_RANK=node, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    module, trainer = Net(), forking(num_nodes=2, max_epochs=1)
    trainer.fit(module)
    return trainer.global_rank, trainer.global_step, bits(module)


@pytest.mark.slow
def test_each_of_two_machines_forks_its_own_workers():
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        first, second = results_of(fork_on_a_node, 2, reserved.getsockname()[1])
    assert (first[:2], second[:2]) == ((0, 3), (2, 3)) and first[2] == second[2]
