"""Which tensors, and which parts of them, one rank holds."""

from diffloom.assembly.model import Model
from diffloom.io.slicing import Slice
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec, AutoencoderSpec, ComponentSpec, DenoiserSpec
from diffloom.split.mesh import Mesh
from diffloom.split.stages import stage_of_layers
from diffloom.split.tensor import TensorSharder


def decodes_with_lead(spec: ComponentSpec, mesh: Mesh) -> bool:
    """Return whether a network is an autoencoder whose decoding this rank shares."""
    is_shared = isinstance(spec, AutoencoderSpec) and spec.share_decoding and mesh.sequence.size > 1
    return bool(is_shared) and mesh.shares_leads_sequence


def shard_network(
    model: Model, name: str, network: Network, mesh: Mesh, cuts: tuple[str, ...]
) -> dict[str, Slice | None]:
    """Shrink an empty network to one rank's share, and list the parameters that the rank must read.

    A network that works for the whole replica is held by the lead, or divided over the lead's tensor group.
    """
    spec, sharder = model.family.component(name), TensorSharder(network, mesh.tensor)
    elsewhere: tuple[str, ...] = ()
    if isinstance(spec, DenoiserSpec) and cuts:
        stage_of = stage_of_layers(spec.blocks(network), cuts)
        elsewhere = tuple(f"{layer}." for layer, stage in stage_of.items() if stage != mesh.stages.index)
    takes_part = not spec.on_lead or mesh.shares_leads_tensors
    if isinstance(spec, AdaptedSpec) and spec.divide and mesh.tensor.size > 1 and takes_part:
        spec.divide(network, sharder)
    if spec.on_lead and not sharder.slices and not (mesh.leads or decodes_with_lead(spec, mesh)):
        return {}
    return {key: sharder.slices.get(key) for key in network.state_dict() if not key.startswith(elsewhere)}
