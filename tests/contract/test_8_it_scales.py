import gc
import tracemalloc

import pytest

from tests.commands import assert_same_weights, load, snapshot
from tests.kits import on_each_datamodule

pytestmark = pytest.mark.slow

_INDEX_BYTES_PER_ITEM = 100


def _is_intern_table(trace):
    """Pathlib interns names, and Python now and then replaces its one table of them, whatever we hold."""
    return trace.size > 1 << 20 and "pathlib" in trace.traceback[0].filename


@on_each_datamodule
def test_memory_grows_only_by_the_index(kit, tmp_path):
    held = []
    sizes = (kit.many_items // 10, kit.many_items // 10, kit.many_items)  # The first pass fills import-time caches.
    for number, items in enumerate(sizes):
        kit.write_data(tmp_path / str(number), items=items)
        tracemalloc.start()
        _, datamodule = kit.build(tmp_path / str(number))
        datamodule.setup("fit")
        batches = iter(datamodule.train_dataloader())
        next(batches)
        gc.collect()
        held.append(sum(trace.size for trace in tracemalloc.take_snapshot().traces if not _is_intern_table(trace)))
        tracemalloc.stop()
    assert held[2] - held[1] < _INDEX_BYTES_PER_ITEM * (sizes[2] - sizes[1])


@on_each_datamodule
def test_caches_are_shared_by_ranks_reused_and_keyed_by_the_data(kit, fit, data, tmp_path):
    before, cache = snapshot(data), tmp_path / "cache"

    def entries():
        return {path: path.stat().st_mtime_ns for path in snapshot(cache)}

    fit(tmp_path / "a", "--data.cache_dir", cache, ranks=2, steps=1).succeeded()
    built = entries()
    fit(tmp_path / "b", "--data.cache_dir", cache, steps=2).succeeded()
    assert built and entries() == built
    assert snapshot(data) == before

    kit.write_data(tmp_path / "other", flavour=1)
    for name, folder in (("used", cache), ("new", tmp_path / "empty cache")):
        fit(tmp_path / name, "--data.cache_dir", folder, data_dir=tmp_path / "other", steps=2).succeeded()
    assert_same_weights(load(tmp_path / "used"), load(tmp_path / "new"))
