"""What a rank holds of the published architectures, counted on the meta device."""

import published
import pytest

from diffloom.assembly.model import Model
from diffloom.assembly.sharding import shard_network
from diffloom.options import ModelChoice, Split
from diffloom.split.mesh import Mesh
from diffloom.split.stages import Block, balanced_cuts, count_weights
from diffloom.weights.networks import empty_network
from support.marks import exhaustive


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "billions", "degrees", "bound"),
    [
        ("flux-full", 11.9, (2, 4, 8), 1.05),
        ("sdxl", 2.57, (2, 4), 1.2),
        ("sana", 0.59, (2, 4), 1.2),
        ("zimage-full", 6.15, (2, 4), 1.1),
        ("klein-full", 3.88, (2, 4), 1.1),
        ("krea-full", 12.82, (2, 4), 1.1),
        *exhaustive(("klein-9b", 9.08, (2, 4), 1.1), ("qwen-full", 20.43, (2, 4), 1.1)),
    ],
)
def test_a_rank_holds_its_share_of_the_denoiser(name, billions, degrees, bound, tmp_path):
    published.save(name, tmp_path, weights=False)
    model = Model.open(ModelChoice(str(tmp_path)))
    whole = count_weights(empty_network(model.source, model.family.denoiser.name))
    assert whole / 1e9 == pytest.approx(billions, abs=0.01)
    for degree in degrees:
        network = empty_network(model.source, model.family.denoiser.name)
        # The first rank holds the most: it gets the longer shares and the biases.
        shard_network(model, model.family.denoiser.name, network, Mesh.unconnected(Split(tensor=degree), 0), ())
        assert count_weights(network) <= bound / degree * whole


def test_cuts_balance_work_and_weights():
    import torch

    def cuts(costs, widths):
        network = torch.nn.Sequential(*(torch.nn.Linear(width, 1, bias=False) for width in widths))
        return balanced_cuts(network, [Block(str(index), cost, None) for index, cost in enumerate(costs)], 2)

    assert cuts([1, 1, 1, 1], [1, 1, 1, 1]) == ("2",)
    assert cuts([3, 1, 1, 1], [3, 1, 1, 1]) == ("1",)
    assert cuts([1, 1, 1, 1], [1, 1, 1, 9]) == ("3",)
