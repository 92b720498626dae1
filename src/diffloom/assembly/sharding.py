"""Which tensors, and which parts of them, one rank holds."""

from typing import Any

from diffloom.assembly.model import Model
from diffloom.io.slicing import Slice
from diffloom.split.mesh import Mesh
from diffloom.split.stages import stage_of_layers
from diffloom.split.tensor import TensorSharder


def shard_network(model: Model, name: str, network: Any, mesh: Mesh, cuts: tuple[str, ...]) -> dict[str, Slice | None]:
    """Shrink an empty network to one rank's share, and list the parameters that the rank must read.

    A network that works for the whole replica is held by the lead, or divided over the lead's tensor group.
    """
    family, sharder = model.family, TensorSharder(network, mesh.tensor)
    elsewhere: tuple[str, ...] = ()
    if name == family.denoiser:
        if cuts:
            stage_of = stage_of_layers(family.layers(network), cuts)
            elsewhere = tuple(f"{layer}." for layer, stage in stage_of.items() if stage != mesh.stages.index)
        if mesh.tensor.size > 1:
            family.divide(network, sharder)
    elif (
        (encoder := family.text_encoder(name)) and encoder.divide and mesh.tensor.size > 1 and mesh.shares_leads_tensors
    ):
        encoder.divide(network, sharder)
    if family.role_of(name).on_lead and not sharder.slices and not mesh.leads:
        return {}
    return {key: sharder.slices.get(key) for key in network.state_dict() if not key.startswith(elsewhere)}
