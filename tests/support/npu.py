"""A simulated accelerator named `npu`. It computes on the CPU, and refuses what an Ascend device would.

It has a memory limit, a copying stream and graphs, and counts what it holds, receives and hands to the host. That shows
where tensors are, and not how a real device's kernels behave. Registering it cannot be undone, so only forked ranks do.
"""

import contextlib
import dataclasses
import functools
import os
import random
import types
import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from diffloom.device import capabilities, streams
from support.npu_graphs import GARBAGE, Frozen, Graph, Pool
from support.ranks import on_ranks

aten = torch.ops.aten
_CROSSING = (aten.copy_.default, aten._to_copy.default)
_TAKING_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_READING = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default)
_8_BIT = {aten._int_mm.default: "int8", aten._scaled_mm.default: "fp8"}
_libraries, _counted, _pinned, _pools = [], set(), weakref.WeakSet(), weakref.WeakSet()


@dataclasses.dataclass
class State:
    limit: int = 1 << 40
    may_pin: int = 1 << 40
    products: tuple = ()
    """The 8-bit products, of which an Ascend has none."""
    is_erratic: bool = False
    """Whether gradients vary from run to run, as atomic additions make them, unless torch is told to prevent that."""

    in_use: int = 0
    peak: int = 0
    received: int = 0
    """Bytes from the host."""
    streamed: int = 0
    """Those of them that came from pinned memory, beside the computing."""
    reads: int = 0
    """How often the host has had to wait for a value."""
    replays: int = 0
    recordings: int = 0
    recording: Graph | None = None
    unjoined: int = 0
    """The copies in that graph for which it has not yet waited."""


state = State()


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype in (torch.float64, torch.complex64, torch.complex128):
            raise TypeError(f"the npu has no {host.dtype}")
        _count(host.untyped_storage())
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = cls._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"npu({self.host!r})"

    def tolist(self):
        state.reads += 1
        return self.host.tolist()

    def untyped_storage(self):
        return self.host.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = _compute(operator, *args, **kwargs or {})
        is_aliasing = operator.namespace == "aten" and torch.Tag.inplace_view in operator.tags
        return return_and_correct_aliasing(operator, args, kwargs or {}, result) if is_aliasing else result


def _count(storage):
    if id(storage) in _counted or any(id(storage) in pool.blocks for pool in _pools):
        return
    _reserve(storage.nbytes())
    _counted.add(id(storage))
    weakref.finalize(storage, _forget, id(storage), storage.nbytes())


def _forget(storage, size):
    _counted.remove(storage)
    _release(size)


def _reserve(size):
    if state.in_use + size > state.limit:
        raise torch.OutOfMemoryError(f"NPU out of memory: {size} bytes beside {state.in_use}")
    state.in_use += size
    state.peak = max(state.peak, state.in_use)


def _release(size):
    state.in_use -= size


def _launch(kernel, args, kwargs=None, written=()):
    """Run a function of the CPU tensors behind the device's, or record it."""
    if state.recording is None:
        return kernel(*args, **kwargs or {})
    return state.recording.record(kernel, args, kwargs or {}, written)


def _written_by(operator, args, kwargs):
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    names = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
    return [each for each in tree_leaves([given.get(name) for name in names]) if torch.is_tensor(each)]


def _compute(operator, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    checked = tensors[:1] if operator in _TAKING_HOST_INDICES else () if operator in _CROSSING else tensors
    if stray := [each for each in checked if not isinstance(each, NpuTensor) and each.ndim]:
        raise RuntimeError(f"{operator} got a {stray[0].device} tensor of shape {tuple(stray[0].shape)} on the npu")
    if operator in _8_BIT and _8_BIT[operator] not in state.products:
        raise NotImplementedError(f"the npu has no {operator}")
    owners = {id(getattr(each, "host", each)): each for each in tensors}
    leaves = (kwargs.get("device") or torch.device("npu")).type != "npu"
    is_read = operator in _READING or (operator in _CROSSING and leaves)
    is_read |= operator is aten.copy_.default and not isinstance(args[0], NpuTensor)
    arriving = [each for each in tensors if not isinstance(each, NpuTensor) and not is_read]
    arriving = [each for each in arriving if each.ndim or operator in _CROSSING]
    state.reads += is_read
    if arriving and _Module.current is not _Module.computing and operator is aten.copy_.default:
        return _Module.current.copy_later(*args[:2])
    state.received += sum(each.nbytes for each in arriving)
    if state.recording is not None and (is_read or arriving):
        raise RuntimeError(f"{operator} needs the host, and cannot be part of a graph")
    is_recorded = state.recording is not None and not operator.is_view

    def on_host(value):
        if is_recorded and torch.is_tensor(value) and not isinstance(value, NpuTensor):
            return Frozen(value)
        is_device = isinstance(value, torch.device) and value.type == "npu"
        return torch.device("cpu") if is_device else value.host if isinstance(value, NpuTensor) else value

    args, kwargs = tree_map(on_host, (args, kwargs))
    if is_recorded:
        result = _launch(operator, args, kwargs, _written_by(operator, args, kwargs))
    else:
        result = operator(*args, **kwargs)
    return tree_map_only(
        torch.Tensor,
        lambda host: owners[id(host)] if id(host) in owners else host if leaves else NpuTensor(host),
        result,
    )


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu")
    with torch.autocast("npu", enabled=False):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, (args, kwargs)
        )
        return operator(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    """It holds no scores in the device's memory."""

    @staticmethod
    def forward(ctx, options, mask, *operands):
        ctx.attend = functools.partial(F.scaled_dot_product_attention, **options)
        ctx.save_for_backward(mask, *operands)
        return NpuTensor(_launch(ctx.attend, [*(each.host for each in operands), mask if mask is None else mask.host]))

    @staticmethod
    def backward(ctx, gradient):
        mask, *operands = ctx.saved_tensors
        hosts = gradient.host, mask if mask is None else mask.host, *(each.host for each in operands)
        return None, None, *map(NpuTensor, _launch(functools.partial(_attention_gradients, ctx.attend), hosts))


def _attention_gradients(attend, gradient, mask, *operands):
    operands = [each.detach().requires_grad_() for each in operands]
    with torch.enable_grad():
        output = attend(*operands, mask)
    is_erratic = state.is_erratic and not torch.are_deterministic_algorithms_enabled()
    gradients = torch.autograd.grad(output, operands, gradient)
    return [each * (1 + is_erratic * 1e-4 * random.SystemRandom().random()) for each in gradients]


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    return _FusedAttention.apply({"is_causal": is_causal, **options}, attn_mask, query, key, value)


class _Event:
    def __init__(self, copies=(), **options):
        self.copies = list(copies)

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        while self.copies:
            self.copies.pop()()

    synchronize = wait


class _Stream:
    """A copy from the host leaves garbage in its target until another stream waits for it."""

    def __init__(self, *args, **kwargs):
        self._copies = []

    def copy_later(self, target, source):
        is_pinned = source.untyped_storage() in _pinned
        assert is_pinned or state.may_pin < 0, "a copy that is not pinned overlaps nothing"
        assert is_pinned or state.recording is None, "a graph cannot copy from memory that is not pinned"
        _launch(torch.Tensor.fill_, [target.host, GARBAGE])
        self._copies.append(functools.partial(_finish_copy, state.recording, target.host, source))
        state.unjoined += state.recording is not None
        return target

    def record_event(self):
        event, self._copies = _Event(self._copies), []
        return event

    def wait_event(self, event):
        if isinstance(event, _Event):
            event.wait()

    def wait_stream(self, stream):
        stream.record_event().wait()


def _finish_copy(graph, target, source):
    assert graph is state.recording, "a capture cannot wait for a copy that began outside it, nor the reverse"
    state.unjoined -= graph is not None
    _launch(_stream_in, [target, source])


def _stream_in(target, source):
    if state.recording is None:
        state.streamed += source.nbytes
        state.received += source.nbytes
    target.copy_(source)


def _pin(size):
    state.may_pin -= size
    if state.may_pin < 0:
        raise RuntimeError("NPU error: out of memory")
    tensor = torch.empty(size, dtype=torch.uint8)
    _pinned.add(tensor.untyped_storage())
    return tensor


def _count_replay():
    state.replays += 1


def _record_graph(work, device, sibling):
    _pools.add(pool := sibling.pool if sibling else Pool(_reserve, _release))
    graph = state.recording = Graph(pool, _count_replay)
    state.recordings += 1
    try:
        result = work()
    finally:
        state.recording = None
        graph.end()
    assert not state.unjoined, "a capture must wait for every copy that it starts"
    return graph, result


class _Module(_DummyBackendModule):
    Stream, Event = _Stream, _Event
    current = computing = _Stream()

    def current_stream(self, device=None):
        return _Module.current

    @contextlib.contextmanager
    def stream(self, stream):
        outer, _Module.current = _Module.current, stream
        try:
            yield
        finally:
            _Module.current = outer

    def mem_get_info(self, device=None):
        return state.limit - state.in_use, state.limit

    def memory_allocated(self, device=None):
        return state.in_use

    memory_reserved = memory_allocated

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def empty_cache(self):
        pass

    def synchronize(self):
        pass

    def is_bf16_supported(self):
        return True

    def get_device_name(self, device=None):
        return "simulated"

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(total_memory=state.limit)


def register():
    _setup_privateuseone_for_python_backend("npu", _Module())
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_compute, "PrivateUse1")
    # `torch.tensor(..., device=)` copies with subclasses switched off.
    kernels.impl(
        "_copy_from",
        lambda source, target, non_blocking=False: _compute(aten.copy_.default, target, source),
        "PrivateUse1",
    )
    kernels.impl("_local_scalar_dense", functools.partial(_compute, aten._local_scalar_dense.default), "PrivateUse1")
    kernels.impl("convolution_overrideable", lambda *args: _compute(aten.convolution.default, *args), "PrivateUse1")
    for operator in (aten.eye.default, aten.arange.default, aten.arange.start, aten.arange.start_step):
        kernels.impl(operator, functools.partial(_compute, operator), "PrivateUse1")  # torch's own would resize.
    kernels.impl("scaled_dot_product_attention", _attend, "AutogradPrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (aten.linear, aten.conv2d, aten.matmul, aten.scaled_dot_product_attention):
        kernels.impl(operator.default, functools.partial(_autocast, operator), "AutocastPrivateUse1")
    _libraries.extend([fallback, kernels])
    # Collectives reach gloo as CPU tensors, so this backend only has to exist.
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    torch.accelerator.current_stream = lambda device=None: _Module.current
    _describe_to_diffloom()


def _describe_to_diffloom():
    """torch's own build has no pinned memory or graphs. An idle process takes none of this device's memory."""
    from diffloom.assembly import kernel_choice, pipeline
    from diffloom.generation import loading
    from diffloom.planning import hardware
    from diffloom.training import trainable as trainee
    from diffloom.training.strategies import pytorch

    # DDP's search for unused parameters pins memory from C++.
    ddp = pytorch.DistributedDataParallel
    pytorch.DistributedDataParallel = lambda *args, **kwargs: ddp(*args, **kwargs | {"find_unused_parameters": False})

    streams._pinned, streams.record_graph = _pin, _record_graph
    pipeline.has_graphs = hardware.has_graphs = trainee.has_graphs = lambda device: True
    hardware.nominal_figures = lambda *kind: dataclasses.replace(capabilities.nominal_figures(*kind), idle_bytes=0)
    for module in (pipeline, kernel_choice, loading, hardware):
        module.quantized_matmuls = lambda place: state.products or capabilities.quantized_matmuls(place)


def run(work, **traits):
    """Do `work` on a rank that has one such device to itself."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    vars(state).update(traits)
    register()
    return work()


def on_npus(count, work, *args, traits=None, **kwargs):
    return on_ranks(count, functools.partial(run, functools.partial(work, *args, **kwargs), **traits or {}))
