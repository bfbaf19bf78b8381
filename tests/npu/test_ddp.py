"""The plugin under a stock Trainer, on two simulated devices."""

import functools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchmetrics import SumMetric

from lightning_models import InputError
from lightning_models.accelerators import NPUDDPStrategy, host_group
from tests.npu.plain import Plain, on_simulated_npu, trained, trained_on_cpu, trainer

pytestmark = pytest.mark.slow

TWO = {"strategy": "npu_ddp", "devices": 2}
NORM = functools.partial(torch.nn.BatchNorm1d, 5)


@on_simulated_npu(ranks=2)
def test_synchronised_batch_norm_on_two_ranks_equals_one_rank_on_the_combined_batch():
    expected = trained_on_cpu(Plain(middle=NORM, batch_size=8))
    model = Plain(middle=NORM)
    torch.testing.assert_close(trained(model, sync_batchnorm=True, **TWO), expected, atol=1e-5, rtol=0)
    assert model.seen == {(f"npu:{dist.get_rank()}", torch.float32)}
    assert dist.get_backend() == "hccl"


@on_simulated_npu(ranks=2)
def test_a_communication_hook_runs_and_only_at_the_end_of_an_accumulation_window():
    calls = []

    def hook(state, bucket):
        calls.append(fitter.fit_loop.batch_idx)
        return allreduce_hook(state, bucket)

    strategy = NPUDDPStrategy(ddp_comm_hook=hook, find_unused_parameters=True)
    fitter = trainer(strategy=strategy, devices=2, accumulate_grad_batches=3, max_steps=3)
    fitter.fit(Plain(batch_size=1))
    assert calls == [2, 5, 7]


@on_simulated_npu(ranks=2)
def test_what_hccl_refuses_is_reduced_all_the_same():
    class Reduce(Callback):
        def on_train_start(self, trainer, pl_module):
            rank = trainer.global_rank
            with pytest.raises(RuntimeError, match="cpu"):
                dist.all_reduce(torch.ones(1))
            assert trainer.strategy.reduce(torch.tensor(rank + 0.5, dtype=torch.float64)).item() == 1
            assert trainer.strategy.reduce(torch.tensor(2 * rank + 1, device=pl_module.device)).item() == 2
            metric = SumMetric(process_group=host_group()).set_dtype(torch.float64)
            metric.update(torch.tensor(1 + rank * 1e-12, dtype=torch.float64))
            assert metric.compute().item() == 2 + 1e-12

    model, fitter = Plain(), trainer(callbacks=Reduce(), **TWO)
    fitter.validate(model)  # This runs in inference mode under HCCL, and must leave the model trainable.
    fitter.fit(model)
    assert fitter.global_step == 6


@on_simulated_npu(ranks=2, HCCL_EXEC_TIMEOUT="4000")
def test_timeouts_keep_the_users_values_and_the_group_closes_at_exit():
    import atexit

    trained(Plain(), **TWO)
    assert (os.environ["HCCL_EXEC_TIMEOUT"], os.environ["HCCL_CONNECT_TIMEOUT"]) == ("4000", "600")
    assert dist.group.WORLD._get_backend(torch.device("npu")).options._timeout > timedelta(seconds=4000)
    atexit._run_exitfuncs()
    assert not dist.is_initialized()


@pytest.mark.parametrize("strategy", ["npu_ddp_spawn", "npu_ddp_notebook"])
@on_simulated_npu(GLOO_SOCKET_IFNAME="lo")
def test_spawned_and_forked_ranks_hand_their_weights_back(strategy):
    weights = trained(Plain(), strategy=strategy, devices=2, precision="16-mixed")
    assert not torch.npu.is_initialized()
    torch.testing.assert_close(weights, trained_on_cpu(Plain(batch_size=8)), atol=1e-3, rtol=0)


@on_simulated_npu()
def test_forking_after_the_npu_was_used_is_refused():
    trained(Plain())
    with pytest.raises(InputError, match="kernel"):
        trained(Plain(), strategy="npu_ddp_notebook", devices=2)
