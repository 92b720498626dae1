"""Real values for boolean and integer results on the null card, since programs take branches and shapes from them.

Each listed operator still runs its CUDA kernel. It then runs again on the CPU, over the same memory.
Other results are whatever the memory held, and are made finite when the host looks at them.
torch calls `install` when it is imported, so import torch before this.
"""

import ctypes
import sys
import warnings

import torch
from torch.utils._pytree import tree_map_only

OPERATORS = """
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar gt.Tensor gt.Scalar ge.Tensor
    ge.Scalar all all.dim all.dims any any.dim any.dims max min argmax sum.dim_IntList isnan add.Tensor
    sub.Tensor mul.Tensor bitwise_and.Tensor bitwise_or.Tensor bitwise_not logical_not where.self index.Tensor cat
    copy_ fill_.Scalar masked_fill_.Scalar arange.start_out
"""
EXACT = {torch.bool, torch.int32, torch.int64}
_library, _lasting = (torch.library.Library("aten", "IMPL") for _ in range(2))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _finite_on_host(tensor: torch.Tensor) -> torch.Tensor:
    is_arbitrary = tensor.is_cuda and tensor.is_floating_point()
    return _on_host(tensor).nan_to_num(0, 0, 0) if is_arbitrary else _on_host(tensor)


def _compute_too(name: str) -> None:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    kernel = torch.library.get_kernel(operator, "CUDA")
    tensor_places = [
        i for i, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor" and not each.kwarg_only
    ]

    def both(keys, *args, **kwargs):
        args = list(args)
        for place in tensor_places:  # `x * 2` arrives with a number, where the kernel takes a tensor.
            if not torch.is_tensor(args[place]):
                other = [each for each in args if torch.is_tensor(each)][-1]
                args[place] = torch.tensor(args[place]).to(torch.result_type(other, args[place]))
        result = kernel.call_boxed(keys, *args, **kwargs)
        if result.dtype in EXACT and result.is_cuda:
            with torch._C._DisableTorchDispatch():
                args, kwargs = tree_map_only(torch.Tensor, _finite_on_host, (args, kwargs))
                _on_host(result).copy_(operator(*args, **kwargs))
        elif result.is_cpu and result.dtype in (torch.float32, torch.float16, torch.bfloat16):
            result.detach().nan_to_num_(0, 0, 0)
        return result

    _library.impl(name, both, "CUDA", with_keyset=True)


def _nonzero(tensor: torch.Tensor) -> torch.Tensor:
    return _on_host(tensor).nonzero().cuda()  # The copy waits for the device, as the real operator does.


def _cumsum(tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Its kernel asks the card for more than this one knows."""
    sums = _finite_on_host(tensor).cumsum(dim, dtype=dtype)
    _on_host(result := torch.empty_like(sums, device=tensor.device)).copy_(sums)
    return result


def _finite_item() -> None:
    kernel = torch.library.get_kernel("aten::_local_scalar_dense", "CUDA")

    def item(keys, tensor):
        value = kernel.call_boxed(keys, tensor)
        return value if abs(value) < 1e30 else 0.0

    _lasting.impl("_local_scalar_dense", item, "CUDA", with_keyset=True)


def suspend() -> None:
    """For timing the host, since these kernels are in Python."""
    _library._destroy()


def resume() -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of each overridden kernel.
        for name in OPERATORS.split():
            _compute_too(name)
        _library.impl("nonzero", _nonzero, "CUDA")
        _library.impl("cumsum", _cumsum, "CUDA")


def install() -> None:
    # diffusers would import it, and it would start CUDA before a job has inserted its card. Commands hide it too.
    sys.modules.setdefault("bitsandbytes", None)
    resume()
    with warnings.catch_warnings(action="ignore"):
        _finite_item()
