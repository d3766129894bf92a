import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import stepwell as sw
from tests.hooks.helpers import quiet
from tests.models import Regressor, loader


class Tuned(Regressor):
    def __init__(self, rate=0.1, folder=Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.example_input_array = torch.ones(1, 4)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss


@pytest.fixture(params=["new", "trained"])
def module(request):
    module = Tuned()
    if request.param == "trained":
        quiet().fit(module)
    return module


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_its_own_hyperparameters_and_no_trainer(module, clone):
    copied = clone(module)
    copied.hparams.rate = 1
    assert (module.hparams.rate, copied.hparams_initial.rate, copied.hparams.folder) == (0.1, 0.1, Path("data"))
    assert torch.equal(copied.layer.weight, module.layer.weight)
    with pytest.raises(RuntimeError, match="no trainer"):
        _ = copied.trainer


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_can_be_scripted_saved_and_loaded(module):
    file, inputs = io.BytesIO(), module.example_input_array
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    assert torch.equal(torch.jit.load(file)(inputs), module(inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_inside_another_can_be_scripted(module):
    inputs = module.example_input_array
    assert torch.equal(torch.jit.script(torch.nn.Sequential(module))(inputs), module(inputs))


@pytest.mark.parametrize("runtime", [None, sw.Runtime])
def test_without_a_trainer_a_module_is_the_only_process_and_has_no_logger(runtime, capsys):
    module = Regressor()
    if runtime is not None:
        runtime().test(module)
    module.print("a", "b", sep="-")
    assert (module.logger, module.loggers, module.global_rank, module.local_rank) == (None, [], 0, 0)
    assert (module.on_gpu, module.example_input_array, capsys.readouterr().out) == (False, None, "a-b\n")


def test_a_module_sees_its_trainers_loggers_and_prints_through_it(capsys):
    loggers, module = [sw.loggers.CSVLogger(name) for name in "ab"], Regressor()
    module.on_train_start = lambda: module.print("[bold]hello")
    quiet(logger=loggers).fit(module)
    assert module.logger is loggers[0] and module.loggers == loggers
    assert "[bold]hello\n" in capsys.readouterr().out


@pytest.mark.parametrize("sync_grads", [False, True])
def test_all_gather_on_one_process_gives_tensors_in_the_same_structure(module, sync_grads):
    gathered = module.all_gather({"count": 3, "parts": [module.layer.bias * 2, 0.5]}, sync_grads=sync_grads)
    assert torch.equal(gathered["count"], torch.tensor(3)) and gathered["parts"][1].item() == 0.5
    assert torch.equal(gathered["parts"][0], module.layer.bias * 2)
    assert gathered["parts"][0].requires_grad == sync_grads


def numbers(count):
    return TensorDataset(torch.arange(count))


def values(batches):
    return [batch[0].tolist() for batch in batches]


def test_from_datasets_shuffles_only_the_training_data():
    data = pickle.loads(pickle.dumps(sw.DataModule.from_datasets(numbers(20), numbers(20), batch_size=20)))
    [shuffled], [in_order] = values(data.train_dataloader()), values(data.val_dataloader())
    assert shuffled != in_order == sorted(shuffled) == list(range(20))


def test_from_datasets_takes_lists_dicts_streams_and_lists_of_samples():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([(1,), (2,)])

    data = sw.DataModule.from_datasets({"a": Stream()}, [numbers(1), numbers(2)], [(5,), (6,)], batch_size=2)
    assert values(data.train_dataloader()["a"]) == [[1, 2]]
    assert [values(each) for each in data.val_dataloader()] == [[[0]], [[0, 1]]]
    assert values(data.test_dataloader()) == [[5, 6]]


def test_from_datasets_builds_a_subclass_and_leaves_other_stages_to_the_module():
    class Named(sw.DataModule):
        def __init__(self, name, batch_size):
            self.save_hyperparameters()

    data, trainer = Named.from_datasets(loader().dataset, batch_size=4, name="pairs"), quiet()
    trainer.fit(Regressor(), datamodule=data)
    assert data.hparams == {"name": "pairs", "batch_size": 4}
    assert (trainer.global_step, trainer.num_val_batches) == (2, [2])
