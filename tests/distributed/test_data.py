"""Which samples each rank gets."""

import warnings
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from stepwell.data import SeededLoader
from stepwell.distributed.data import shard
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Regressor, quiet_trainer

NUMBERS = list(range(11))
LOADERS = {
    "in order": lambda: DataLoader(NUMBERS, 2),
    "shuffled": lambda: DataLoader(NUMBERS, 2, shuffle=True),
    "own generator": lambda: DataLoader(NUMBERS, 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(NUMBERS, 2, sampler=WeightedRandomSampler([1] * 11, 11, replacement=False)),
    "own batches": lambda: DataLoader(NUMBERS, batch_sampler=[[0], [1, 2, 3], [4, 5], [6, 7, 8, 9, 10]]),
    "unbatched": lambda: DataLoader(NUMBERS, batch_size=None),
    "seeded": lambda: SeededLoader(DataLoader(NUMBERS, 3, shuffle=True)),
}


def numbers_of(batches):
    return [number for batch in batches for number in torch.as_tensor(batch).flatten().tolist()]


def shares(make, world_size, training):
    found = []
    for own in range(world_size):
        torch.manual_seed(own)
        loader = shard(make(), own, world_size, training, lambda: 7)
        found.append(list(loader))
        assert len(found[-1]) == len(loader)
    return found


@pytest.mark.parametrize("world_size", [2, 3, 16])
@pytest.mark.parametrize("name", LOADERS)
def test_evaluation_sees_each_sample_once_and_training_equally_many_batches(name, world_size):
    assert sorted(number for each in shares(LOADERS[name], world_size, False) for number in numbers_of(each)) == NUMBERS
    training = shares(LOADERS[name], world_size, True)
    assert len(set(map(len, training))) == 1
    assert {number for each in training for number in numbers_of(each)} == set(NUMBERS)


def test_drop_last_drops_what_one_process_would():
    found = shares(lambda: DataLoader(NUMBERS, 3, drop_last=True), 2, False)
    assert sorted(numbers_of(found[0] + found[1])) == list(range(9))


def draw(batch):
    return torch.rand(()).item()


def test_workers_of_ranks_with_one_seed_draw_different_numbers():
    drawn = []
    for own in (0, 1, 1):
        torch.manual_seed(0)
        drawn.append(list(shard(DataLoader([0, 1], num_workers=1, collate_fn=draw), own, 2, True, int)))
    assert drawn[0] != drawn[1] == drawn[2]


def test_the_users_loader_is_untouched_and_one_that_is_sharded_is_kept():
    whole = DataLoader(NUMBERS, 2)
    assert len(shard(whole, 0, 2, True, int)) == 3
    assert numbers_of(whole) == NUMBERS
    own = DataLoader(NUMBERS, sampler=DistributedSampler(NUMBERS, 2, 0))
    assert shard(own, 0, 2, True, int) is own


class Noting(Regressor):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def training_step(self, batch, batch_idx):
        self.seen.setdefault(self.current_epoch, []).extend(numbers_of([batch]))
        return self(torch.ones(4)).sum()

    def validation_step(self, batch, batch_idx):
        self.seen.setdefault("validation", []).extend(numbers_of([batch]))

    def predict_step(self, batch, batch_idx):
        return batch


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Overstated(Stream):
    def __len__(self):
        return 10


def seen_in(training, validation=None, module=None, **flags):
    module = module or Noting()
    trainer = quiet_trainer(**ddp_flags(enable_checkpointing=False, num_sanity_val_steps=0, **flags))
    trainer.fit(module, training, [[0]] if validation is None else validation)
    return module.seen


class Miscounted:
    """A sampler of `size` indices that says that it has `length`."""

    def __init__(self, size, length):
        self.size, self.length = size, length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(range(self.size))


class Growing(Noting):
    def __init__(self):
        super().__init__()
        self.pool = list(range(3))

    def on_train_epoch_end(self):
        self.pool += range(3, 6)


def after_an_unannounced_end(stream):
    """The weights and steps of a run whose every batch has a gradient of its own."""
    torch.manual_seed(0)
    module = Regressor()
    module.training_step = lambda batch: module(torch.ones(4) * (batch + rank())).sum()
    trainer = quiet_trainer(**ddp_flags(enable_checkpointing=False, accumulate_grad_batches=2, limit_val_batches=0))
    trainer.fit(module, DataLoader(stream))
    return trainer.global_step, module.layer.weight.tolist()


def on_three_ranks():
    torch.manual_seed(rank())
    warnings.filterwarnings("error", ".*is empty")
    size = (5, 3, 4)[rank()]
    return {
        "shuffled": seen_in(DataLoader(range(12), 2, shuffle=True), DataLoader(range(7), 2)),
        "few": seen_in(DataLoader(range(3)), DataLoader(range(2))),
        "streams": seen_in(DataLoader(Stream(size)), DataLoader(Stream(size)), accumulate_grad_batches=2),
        "overstated": seen_in(DataLoader(Overstated(size))),
        "lists": seen_in(list(range(size)), val_check_interval=0.5),
        "understated": seen_in(Miscounted(size, 2), DataLoader(range(7), sampler=Miscounted(7, 30))),
        "miscounted": seen_in(DataLoader(range(9), sampler=Miscounted(9, 3))),
        "growing": seen_in(DataLoader((growing := Growing()).pool), module=growing),
        "windows": [after_an_unannounced_end(kind(size)) for kind in (Stream, Overstated)],
        "whole": seen_in(DataLoader(range(3)), use_distributed_sampler=False),
        "predicted": numbers_of(quiet_trainer(**ddp_flags()).predict(Noting(), DataLoader(range(7), 2))),
    }


def test_ranks_share_the_data_and_end_their_epochs_together():
    ranks = results_of(on_three_ranks, 3)
    epochs = [[number for each in ranks for number in each["shuffled"][epoch]] for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[0] != epochs[1]
    assert Counter(number for each in ranks for number in each["shuffled"]["validation"]) == dict.fromkeys(range(7), 2)
    assert [each["few"].get("validation") for each in ranks] == [[0, 0], [1, 1], None]
    for each, size in zip(ranks, (5, 3, 4), strict=True):
        for name in ("streams", "overstated", "understated", "lists", "whole"):
            assert each[name][0] == each[name][1] == [0, 1, 2]
        assert each["streams"]["validation"] == 2 * list(range(size))
        assert each["windows"] == [ranks[0]["windows"][0]] * 2
    assert [each["understated"]["validation"] for each in ranks] == [2 * [0, 3, 6], 2 * [1, 4], 2 * [2, 5]]
    assert [each["miscounted"][0] for each in ranks] == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert [each["growing"][1] for each in ranks] == [[0, 3], [1, 4], [2, 5]]
    assert [each["predicted"] for each in ranks] == [[0, 3, 6], [1, 4], [2, 5]]


class Buckets:
    """Counts its passes, and has nothing by which to tell whether it is divided."""

    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        return iter(self.batches)


def predicted_from_own_divisions():
    batches, own = [NUMBERS[at : at + 2] for at in range(0, 11, 2)], slice(rank(), None, 2)
    loaders = {
        "whole": DataLoader(NUMBERS, batch_sampler=(whole := Buckets(batches))),
        "batch sampler": DataLoader(NUMBERS, batch_sampler=Buckets(batches[own])),
        "seeded": SeededLoader(DataLoader(NUMBERS, batch_sampler=batches[own])),
        "sampler": DataLoader(NUMBERS, 2, sampler=torch.utils.data.SubsetRandomSampler(NUMBERS[own])),
        "another order": DataLoader(NUMBERS, 2, sampler=NUMBERS[rank() :] + NUMBERS[: rank()]),
        "dataset": DataLoader(torch.utils.data.Subset(NUMBERS, NUMBERS[:10][own])),
        "generator": DataLoader(NUMBERS, shuffle=True, generator=torch.Generator().manual_seed(rank())),
    }
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        outputs = quiet_trainer(**ddp_flags()).predict(Noting(), list(loaders.values()))
    said = [str(each.message) for each in heard if "use_distributed_sampler=False" in str(each.message)]
    return dict(zip(loaders, map(numbers_of, outputs), strict=True)), said, whole.passes


def test_data_that_the_user_has_divided_is_not_divided_again_in_silence():
    (first, (order, dataset, generator), passes), (second, *_) = results_of(predicted_from_own_divisions, 2)
    for name in ("whole", "batch sampler", "seeded", "sampler"):
        assert sorted(first[name] + second[name]) == NUMBERS, name
    assert "list has another order on each rank" in order
    assert "loader 5 differs among the ranks in the indices of a Subset" in dataset
    assert "loader 6 differs among the ranks in the seed" in generator
    assert passes == 1


def warned_of(loaders):
    """For each loader, what a fit says about dividing it."""
    said = {}
    for name, loader in loaders.items():
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            seen_in(loader, max_epochs=1)
        said[name] = " ".join(str(each.message) for each in heard if "use_distributed_sampler" in str(each.message))
    return said


def warned_of_equal_lengths():
    numbers = torch.arange(8)
    datasets = {"whole": numbers, "tensor": numbers[rank() :: 2], "list": numbers[rank() :: 2].tolist()}
    return warned_of({name: DataLoader(each, 2) for name, each in datasets.items()})


def test_datasets_of_one_length_with_other_samples_on_each_rank_are_warned_of():
    for said in results_of(warned_of_equal_lengths, 2):
        assert not said.pop("whole")
        assert all("differs among the ranks in the samples that" in each for each in said.values()), said


def warned_of_hugging_face_data():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    table = Dataset.from_dict({"number": list(range(8))})
    stream = table.to_iterable_dataset(num_shards=2)
    datasets = {
        "whole": table.shuffle(seed=0),
        "contiguous": table.shard(2, rank(), contiguous=True),
        "strided": table.shard(2, rank(), contiguous=False),
        "whole stream": stream.shuffle(seed=0, buffer_size=4),
        "split stream": split_dataset_by_node(stream, rank(), 2),
        "sharded stream": stream.shard(2, rank()),
    }
    return warned_of(
        {
            name: DataLoader(each, 2, collate_fn=lambda rows: [row["number"] for row in rows])
            for name, each in datasets.items()
        }
    )


@pytest.mark.slow
def test_hugging_face_data_that_is_divided_twice_or_not_at_all_is_warned_of():
    for said in results_of(warned_of_hugging_face_data, 2):
        assert [name for name in said if said[name]] == ["contiguous", "strided", "whole stream"]
        assert "the samples that the dataset holds" in said["contiguous"] and said["strided"] == said["contiguous"]
        assert said["whole stream"].count("split_dataset_by_node") == 1
