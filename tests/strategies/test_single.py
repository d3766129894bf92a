import json
import os
import subprocess
import sys
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import stepwell as sw
from stepwell.strategies import SingleDevice, move_to_device
from tests.models import Regressor, loader
from tests.strategies import placement
from tests.torch_versions import needs_simulated_device


@pytest.fixture(scope="module")
def simulated(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("simulated")
    command = [sys.executable, "-m", "tests.strategies.placement", "report.json"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}, check=True)
    return json.loads((folder / "report.json").read_text())


@needs_simulated_device
@pytest.mark.parametrize("check", placement.SIMULATED_CHECKS)
def test_on_the_simulated_device(check, simulated):
    if simulated[check] != "passed":
        pytest.fail(simulated[check], pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("check", placement.CHECKS)
def test_on_cuda(check):
    placement.CHECKS[check]("cuda")


def test_the_cpu_costs_nothing_per_batch():
    runtime, heard = sw.Runtime(plugins=[SingleDevice()], max_epochs=1), []
    runtime.on("train.started", lambda event: heard.append(runtime.bus.subscribers("train_batch.ready")))
    runtime.fit(Regressor())
    assert heard == [[]]


def transfer_hooks(owner, name, calls):
    def hook(label):
        def call(batch, *rest):
            calls.append((name, label, *rest))
            return [batch[0] + 1, batch[1]]

        return call

    owner.on_before_batch_transfer, owner.on_after_batch_transfer = hook("before"), hook("after")
    owner.transfer_batch_to_device = hook("transfer")
    return owner


def test_the_three_transfer_hooks_change_the_batch_in_turn():
    calls, batch = [], [torch.zeros(1, 4), torch.zeros(1, 2)]
    module = transfer_hooks(Regressor(), "module", calls)
    predictions = placement.on("cpu").predict(module, [iter([batch]), iter([batch])])
    steps = [("before",), ("transfer", torch.device("cpu")), ("after",)]
    assert calls == [("module", *step, index) for index in (0, 1) for step in steps]
    assert torch.equal(predictions[1][0], module(torch.full((1, 4), 3.0)))


def test_a_data_modules_transfer_hook_comes_before_the_modules():
    calls = []
    data = transfer_hooks(sw.DataModule(), "data", calls)
    data.test_dataloader, data.on_after_batch_transfer = lambda: loader(1), None
    placement.on("cpu").test(transfer_hooks(Regressor(), "module", calls), datamodule=data)
    assert [call[:2] for call in calls] == [("data", "before"), ("data", "transfer"), ("module", "after")]


def test_a_transfer_hook_may_leave_out_the_index_and_call_the_default():
    class Short(Regressor):
        def transfer_batch_to_device(self, batch, device):
            return super().transfer_batch_to_device([batch[0] * 0, batch[1]], device, 0)

    module = Short()
    assert torch.equal(placement.on("cpu").predict(module)[0], module.layer.bias.expand(2, 2))


def test_a_transfer_hook_that_returns_nothing_is_named():
    module = Regressor()
    module.on_after_batch_transfer = lambda batch, dataloader_idx: None
    with pytest.raises(TypeError, match="on_after_batch_transfer returned None"):
        placement.on("cpu").test(module)


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    first: torch.Tensor
    late: int = field(init=False)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: ["text", (None, {"x": x})], lambda batch: batch[1][1]["x"]),
        (lambda x: Pair(x, 1), lambda batch: batch.first),
        (lambda x: OrderedDict(x=x), lambda batch: batch["x"]),
        (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (lambda x: deque([x], maxlen=3), lambda batch: batch[0]),
        (Frozen, lambda batch: batch.first),
        (lambda x: pack_sequence([x]), lambda batch: batch.data),
    ],
)
def test_a_batch_keeps_its_type_and_the_original_stays_where_it_was(pack, unpack):
    batch = pack(torch.zeros(2))
    moved = move_to_device(batch, "meta")
    assert type(moved) is type(batch)
    assert (unpack(moved).device.type, unpack(batch).device.type) == ("meta", "cpu")


def test_an_object_that_moves_in_place_is_kept():
    class Graph:
        def to(self, device):
            self.device = device

    graph = Graph()
    assert move_to_device([graph, range(3)], "meta") == [graph, range(3)]
    assert graph.device == torch.device("meta")


def test_collectives_on_one_process_give_the_value_back():
    strategy, value = SingleDevice(), torch.ones(2, requires_grad=True)
    strategy.barrier()
    assert strategy.reduce(value) is strategy.broadcast(value) is strategy.all_gather(value, sync_grads=True) is value
    gathered = strategy.all_gather({"value": value})["value"]
    assert torch.equal(gathered, value) and not gathered.requires_grad
