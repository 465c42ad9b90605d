import copy

import pytest
import torch
from msgspec.structs import replace
from support import SMALL_NETWORK, random_batch
from torch.testing import assert_close

from boxwright.detectors.centerpoint.objectives import PointObjective
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.objective import ParameterGroup
from boxwright.engine.training.step import TrainStep, dropping, one_cycle, warm_cosine
from boxwright.models.centerpoint.model import CenterPoint


@pytest.mark.parametrize(
    ("progress", "rate", "beta"),
    [(0, 1e-4, 0.95), (0.2, 5.5e-4, 0.9), (0.4, 1e-3, 0.85), (0.7, 5e-4, 0.9), (1, 1e-8, 0.95)],
)
def test_the_published_cycle(progress, rate, beta):
    found = one_cycle(torch.tensor(progress), 1e-3, 0.4)
    assert [value.item() for value in found] == pytest.approx([rate, beta], rel=1e-3)


def test_the_update_is_clipping_and_torch_adamw(rng):
    model, config = CenterPoint(SMALL_NETWORK, 5), TrainConfig(weight_decay=0.5, clip_norm=2)
    twin, step = (
        copy.deepcopy(model),
        TrainStep(PointObjective(model, torch.float32, TrainConfig()), config, 5),
    )
    optimiser = torch.optim.AdamW(twin.parameters(), weight_decay=config.weight_decay)
    for number in range(5):
        batch = random_batch(rng)
        twin.load_state_dict(model.state_dict())
        optimiser.zero_grad()
        sum(twin.losses(*batch).values()).backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 2) > 2
        rate, beta = one_cycle(torch.tensor(number / 5), config.learning_rate, config.warmup)
        optimiser.param_groups[0].update(lr=rate.item(), betas=(beta.item(), 0.99))
        optimiser.step()
        step(*batch)
        assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-6)


def test_a_non_finite_step_is_counted_and_changes_nothing(rng):
    model, batch = CenterPoint(SMALL_NETWORK, 5), random_batch(rng)
    step = TrainStep(PointObjective(model, torch.float32, TrainConfig()), TrainConfig(), 10)

    def snapshot():
        return copy.deepcopy({k: v for k, v in (model.state_dict() | step.state).items() if v.ndim})

    def counts():
        return [step.state[name].item() for name in ("steps", "skipped", "streak")]

    step(*batch)
    before, overflowing = snapshot(), batch[0].clone()
    overflowing[..., 3] = 3e38
    for _ in range(2):
        step(overflowing, *batch[1:])
    assert counts() == [3, 2, 2]
    assert_close(snapshot(), before, rtol=0, atol=0)
    assert step(*batch)[0].isfinite().all()
    assert counts() == [4, 2, 0]
    assert not torch.equal(snapshot()["head.heat.weight"], before["head.heat.weight"])


def test_the_cosine_schedule_warms_up_from_a_third():
    rates, betas = warm_cosine(torch.tensor([0, 500, 500_000, 10**6]), 10**6, 6.0, 500)
    assert_close(rates, torch.tensor([2, 6, 3.003, 0.006]))
    assert (betas == 0.9).all()


def test_the_rate_drops_tenfold_at_each_share():
    rates, _ = dropping(torch.tensor([0, 0.39, 0.4, 0.9]), 1.0, (0.4, 0.72))
    assert_close(rates, torch.tensor([1, 1, 0.1, 0.01]))


@pytest.mark.parametrize("head", ["branches", "linear"])
def test_the_warm_up_trains_the_heat_map_alone_and_only_the_offset_decays(head, rng):
    config = TrainConfig(schedule="drops", weight_decay=0, offset_decay=10, heat_until=0.5)
    model, batch = CenterPoint(replace(SMALL_NETWORK, head=head), 5).eval(), random_batch(rng)
    objective = PointObjective(model, torch.float32, config)
    step, cells = TrainStep(objective, config, 2), torch.arange(12).view(2, 2, 3)
    shared = model.head(model.features(batch[0], torch.float32)[0])[1].detach()
    before = model.head.boxes(shared, cells)
    objective.advance(config, 0.5)
    warming = objective.mode()
    step(*batch)
    changed = (model.head.boxes(shared, cells) != before).flatten(0, 2).any(0)
    assert "box" not in step.figure_names and changed.nonzero().ravel().tolist() == [0, 1]
    objective.advance(config, 1)
    assert objective.mode() != warming
    step(*batch)
    assert "box" in step.figure_names and (model.head.boxes(shared, cells) != before).all()


def test_groups_have_their_rates_wherever_they_lie_and_frozen_weights_stay(rng):
    class Grouped(PointObjective):
        def parameter_groups(self, config):
            return {"neck": ParameterGroup(self.model.neck.parameters(), 0.25)}

    model, batch = CenterPoint(SMALL_NETWORK, 5), random_batch(rng)
    config, changes = TrainConfig(weight_decay=0.5, learning_rate=0.1), []
    model.head.shared.requires_grad_(False)
    for kind in PointObjective, Grouped:
        own = copy.deepcopy(model)
        TrainStep(kind(own, torch.float32, config), config, 5)(*batch)
        pairs = zip(own.named_parameters(), model.parameters(), strict=True)
        changes.append({name: (after - before).detach() for (name, after), before in pairs})
    plain, grouped = changes
    for name, change in plain.items():
        assert change.any() != name.startswith("head.shared."), name
        share = 0.25 if name.startswith("neck.") else 1
        torch.testing.assert_close(grouped[name], share * change, rtol=1e-3, atol=1e-6)
