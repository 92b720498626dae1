"""Deciding which of a network's tensors, and which slices of them, one rank of a split holds."""

from diffloom.assembly.model import Model
from diffloom.io.slicing import Slice
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec, AutoencoderSpec, ComponentSpec, DenoiserSpec
from diffloom.split.mesh import Mesh
from diffloom.split.stages import stage_of_layers
from diffloom.split.tensor import TensorSharder


def decodes_with_lead(spec: ComponentSpec, mesh: Mesh) -> bool:
    """Return whether a network is an autoencoder whose decoding this rank shares with the first rank of its group."""
    is_shared = isinstance(spec, AutoencoderSpec) and spec.share_decoding and mesh.sequence.size > 1
    return bool(is_shared) and mesh.shares_leads_sequence


def shard_network(
    model: Model, name: str, network: Network, mesh: Mesh, cuts: tuple[str, ...]
) -> dict[str, Slice | None]:
    """Shard an empty network in place for one rank, and return the slice of each tensor that the rank must load.

    A slice of None means the full tensor. A network that runs once for the whole replica is held by the lead rank, or
    sharded over the lead's tensor group.
    """
    spec = model.family.component(name)
    sharder = TensorSharder(network, mesh.tensor)
    stage_of = stage_of_layers(spec.blocks(network), cuts) if isinstance(spec, DenoiserSpec) and cuts else {}
    on_other_stages = tuple(f"{block}." for block, stage in stage_of.items() if stage != mesh.stages.index)
    takes_part = not spec.on_lead or mesh.shares_leads_tensors
    if isinstance(spec, AdaptedSpec) and spec.divide and mesh.tensor.size > 1 and takes_part:
        spec.divide(network, sharder)
    if spec.on_lead and not sharder.slices and not (mesh.leads or decodes_with_lead(spec, mesh)):
        return {}
    return {key: sharder.slices.get(key) for key in network.state_dict() if not key.startswith(on_other_stages)}
