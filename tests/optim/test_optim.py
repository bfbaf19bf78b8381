import math

import pytest
import torch
from torch import nn

from lightning_models import InputError, kernels
from lightning_models.optim import Muon, OptimizerSettings, Schedule, ScheduleSettings
from lightning_models.optim.muon import orthogonalise
from lightning_models.optim.optimizers import build_optimizer
from lightning_models.optim.schedules import Plateau, learning_rate


def _module():
    torch.manual_seed(0)
    return nn.ModuleDict({"table": nn.Embedding(5, 4), "hidden": nn.Conv1d(4, 6, 3), "norm": nn.LayerNorm(4)})


def _step(optimizer, module, seed=0):
    torch.manual_seed(seed)
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "inverse_sqrt", "warmup_steps": 4, "warmup_init_lr": 0.2}, {0: 0.2, 2: 0.6, 4: 1, 16: 0.5}),
        ({"name": "inverse_sqrt"}, {0: 1, 4: 0.5}),
        ({"name": "linear", "warmup_steps": 10, "decay_fraction": 0.5}, {5: 0.5, 50: 1, 75: 0.5, 100: 0}),
        ({"name": "cosine"}, {0: 1, 25: (2 + 2**0.5) / 4, 100: 0}),
        (
            {"epoch_lrs": [0.4, 0.2], "anneal_from_epoch": 3, "shrink": 0.5},
            {0: 0.4, 10: 0.2, 20: 0.2, 30: 0.1, 40: 0.05},
        ),
    ],
)
def test_schedules(settings, expected):
    schedule = ScheduleSettings(**settings)
    rates = {
        step: learning_rate(schedule, 1.0, step=step, epoch=step // 10, total_steps=100, plateau=Plateau())
        for step in expected
    }
    assert rates == pytest.approx(expected)


def test_a_schedule_is_a_torch_scheduler_that_resumes_with_a_new_length():
    def made(total_steps):
        optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in (1.0, 3.0)])
        return optimizer, Schedule(optimizer, {"name": "linear"}, total_steps)

    (optimizer, schedule), rates = made(4), []
    for _ in range(2):
        optimizer.step()
        schedule.step()
        rates.append([group["lr"] for group in optimizer.param_groups])
    assert isinstance(schedule, torch.optim.lr_scheduler.LRScheduler) and rates == [[0.75, 2.25], [0.5, 1.5]]
    optimizer, longer = made(8)
    longer.load_state_dict(schedule.state_dict())
    assert longer.get_last_lr() == [group["lr"] for group in optimizer.param_groups] == [0.75, 2.25]


def test_a_schedule_that_ends_needs_to_know_when():
    with pytest.raises(InputError, match="max_steps"):
        learning_rate(ScheduleSettings("linear"), 1, step=0, epoch=0, total_steps=math.inf, plateau=Plateau())


@pytest.mark.parametrize("patience", [0, 2])
def test_plateau_is_torchs(patience):
    optimizer = torch.optim.SGD(_module().parameters(), lr=1.0)
    theirs, ours = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience), Plateau()
    for loss in [5, 4, 4, 4.5, 3.9999, 3, 3, 3, 3, 3, 3, 2]:
        theirs.step(loss)
        ours.observe(loss, ScheduleSettings("plateau", shrink=0.5, patience=patience))
        assert ours.factor == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (96, 32)])
@pytest.mark.parametrize("rank", [2, 32])
def test_orthogonalising_equals_the_plain_iteration(shape, rank):
    torch.manual_seed(0)
    matrices = torch.randn(3, shape[0], rank) @ torch.randn(3, rank, shape[1])
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrices), (left * values[:, None] @ right).float(), atol=5e-3, rtol=0)


def test_muon_is_torchs_muon_on_matrices_and_adamw_on_the_rest():
    ours, theirs = (nn.ParameterList([torch.ones(8, 20), torch.ones(8)]) for _ in range(2))
    shared = {"lr": 0.1, "weight_decay": 0.1}
    optimizer = Muon([{"params": ours[:1], "matrices": True}, {"params": ours[1:]}], **shared)
    muon = torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **shared)
    adamw = torch.optim.AdamW(theirs[1:], betas=(0.9, 0.98), **shared)
    for seed in range(3):
        _step(optimizer, ours, seed)
        _step(muon, theirs, seed)
        adamw.step()
    torch.testing.assert_close(ours[0], theirs[0], atol=5e-3, rtol=0)  # Torch's iterates in bfloat16.
    torch.testing.assert_close(ours[1], theirs[1])


def test_groups_follow_the_names():
    settings = OptimizerSettings("muon", lr=1, adam_lr=2, weight_decay=0.5, no_decay=["bias", "n*m"])
    groups = build_optimizer(_module(), settings, adamw_parts=["table"]).param_groups
    assert [(group["param_names"], group["matrices"], group["lr"], group["weight_decay"]) for group in groups] == [
        (["hidden.weight"], True, 1, 0.5),
        (["table.weight"], False, 2, 0.5),
        (["hidden.bias", "norm.weight", "norm.bias"], False, 2, 0),
    ]
    with pytest.raises(InputError, match=r"biass.*\bbias\b"):
        build_optimizer(_module(), OptimizerSettings(no_decay=["biass"]))


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd", "adagrad", "muon"])
def test_loading_state_keeps_the_new_settings_and_follows_the_parameters(name):
    module, extra = _module(), {"momentum": 0.9} if name == "sgd" else {}
    before = build_optimizer(module, OptimizerSettings(name, lr=0.1, **extra))
    _step(before, module)
    after = build_optimizer(module, OptimizerSettings(name, lr=0.2, no_decay=["table"], **extra))
    after.load_state_dict(before.state_dict())
    assert {group["lr"] for group in after.param_groups} == {0.2}
    for parameter in module.parameters():
        assert before.state[parameter]
        torch.testing.assert_close(after.state[parameter], before.state[parameter])


def test_a_setting_that_the_optimiser_lacks_is_pointed_out(messages):
    build_optimizer(_module(), OptimizerSettings("sgd", betas=(0.9, 0.9)))
    assert len(messages) == 1 and "betas" in messages[0]


@pytest.mark.parametrize("probability", [0.01, 0.3, 0.9])
def test_dropout_drops_its_share_in_every_lane_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    dropped = kernels.dropout(torch.ones(400_001), probability, training=True)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert (dropped[:-1].view(-1, 4) == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.005)
