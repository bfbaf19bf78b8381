import copy
import itertools
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_models.datamodules.loader import BatchDataset, ResumableLoader
from lightning_models.datamodules.transformer.indexed import IndexedFile
from lightning_models.transformer.text.vocabulary import EOS
from tests.transformer.test_binary import write_indexed


class _Noisy:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def plan(self, random):
        return random.permutation(self.count).tolist()

    def load(self, entry, random):
        return entry, random.random()


def _endless(loader):
    while True:
        yield from loader


@pytest.mark.parametrize("seed", range(10))
def test_ranks_share_each_epoch_evenly_and_resume_anywhere(seed):
    draw = random.Random(seed)
    count, world = draw.randint(1, 20), draw.randint(1, 4)

    def loader(rank):
        return ResumableLoader.of(BatchDataset(_Noisy(count), seed), training=True, rank=rank, world_size=world)

    shares = [list(loader(rank)) for rank in range(world)]
    assert {len(share) for share in shares} == {len(loader(0))}
    assert sorted(entry for entry, _ in set(itertools.chain(*shares))) == list(range(count))

    length = 3 * len(shares[0])
    expected = list(itertools.islice(_endless(loader(0)), length))
    assert len(set(expected)) == length
    for stop in range(length):
        first, second = loader(0), loader(0)
        before = list(itertools.islice(_endless(first), stop))
        second.load_state_dict(first.state_dict())
        assert before + list(itertools.islice(_endless(second), length - stop)) == expected


def test_workers_change_nothing_and_their_head_start_is_not_counted():
    plain, parallel = (
        ResumableLoader.of(BatchDataset(_Noisy(9)), training=True, num_workers=workers) for workers in (0, 2)
    )
    assert next(iter(parallel)) == next(iter(plain))
    assert parallel.state_dict() == {"epoch": 0, "position": 1}
    assert list(parallel) == list(plain)


def test_evaluation_repeats_itself_even_after_an_unfinished_pass():
    loader = ResumableLoader.of(BatchDataset(_Noisy(5)), training=False)
    whole = list(loader)
    next(iter(loader))
    loader.sampler.set_epoch(3)
    assert list(loader) == whole


class _Signed(_Noisy):
    def load(self, entry, random):
        return *super().load(entry, random), os.getpid()


def test_training_workers_serve_on_through_epochs_and_follow_a_seek():
    plain, parallel = (
        ResumableLoader.of(BatchDataset(_Signed(3)), training=True, num_workers=workers) for workers in (0, 1)
    )
    ours, theirs = (list(itertools.islice(_endless(loader), 8)) for loader in (parallel, plain))
    assert [batch[:2] for batch in ours] == [batch[:2] for batch in theirs]
    assert len({batch[2] for batch in ours}) == 1
    parallel.seek(1, 1)
    assert (
        [batch[:2] for batch in copy.deepcopy(parallel)]
        == [batch[:2] for batch in parallel]
        == [x[:2] for x in ours[4:6]]
    )
    parallel.close()
    assert not any(child.name.startswith("Process") for child in multiprocessing.active_children())


def test_threads_read_a_binary_corpus_at_once_without_calls_that_windows_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pread", raising=False)
    sentences = [[number + 4] * (number % 7) + [EOS] for number in range(300)]
    write_indexed(tmp_path / "a", sentences)
    file = IndexedFile(tmp_path / "a.idx", tmp_path / "a.bin")
    with ThreadPoolExecutor(4) as pool:
        assert [ids.tolist() for ids in pool.map(file.__getitem__, range(300))] == sentences
