"""A GPU without hardware. Its tensors claim to be on cuda:0, keep their values on the host, and obey CUDA's rules.

It finds misplaced tensors, and counts operations and waits of the host. It knows no kernels, streams or NCCL. It relies
on torch's private interfaces and changes its process for good, so it needs a process of its own.
"""

import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from maekit.data.loading import workers
from maekit.runtime import devices

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_READ_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
_INDEX = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach")


class Tally:
    def __init__(self):
        self.clear()

    def clear(self):
        self.operations, self.waits = 0, Counter()

    def note_wait(self):
        ours = [frame for frame in traceback.extract_stack() if "/src/maekit/" in frame.filename]
        self.waits[f"{ours[-1].filename}:{ours[-1].lineno}" if ours else "outside"] += 1


tally = Tally()


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=GPU)
        tensor.host_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __deepcopy__(self, _):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def untyped_storage(self):
        return self.host_values.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(GPU)

    @torch.no_grad()
    def backward(self, gradient=None):
        """Autograd's own engine would ask the driver for streams."""
        gradients = {(self.grad_fn, 0): torch.ones_like(self) if gradient is None else gradient}
        for node in _in_backward_order(self.grad_fn):
            results = node(*(gradients.pop((node, slot), None) for slot in range(len(node._input_metadata))))
            for edge, result in zip(
                node.next_functions, results if type(results) is tuple else [results], strict=False
            ):
                if edge[0] is not None and result is not None:
                    expected = edge[0]._input_metadata[edge[1]]
                    result = result.sum_to_size(expected.shape).to(expected.dtype)
                    gradients[edge] = gradients[edge] + result if edge in gradients else result


def _in_backward_order(root):
    users, unvisited = defaultdict(set, {root: set()}), [root]
    while unvisited:
        user = unvisited.pop()
        for node in {node for node, _ in user.next_functions} - {None}:
            if node not in users:
                unvisited.append(node)
            users[node].add(user)
    return TopologicalSorter(users).static_order()


def _on_gpu(value):
    return isinstance(value, GpuTensor)


def _dispatch(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_gpu = any(map(_on_gpu, tensors))
    ends_on_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else reads_gpu
    if not reads_gpu and not ends_on_gpu:
        return operation(*args, **kwargs)

    if name == "_to_copy":
        waits = reads_gpu != ends_on_gpu and not kwargs.get("non_blocking")
    elif name == "copy_":
        waits = _on_gpu(args[0]) != _on_gpu(args[1]) and True not in args[2:]
    elif name in _INDEX and _on_gpu(args[0]):
        waits = any(not _on_gpu(index) or index.dtype == torch.bool for index in args[1] if index is not None)
    else:
        waits = name in _READ_VALUES
        mixed = reads_gpu and any(tensor.ndim and not _on_gpu(tensor) for tensor in tensors)  # scalars may mix
        changes_host = operation._schema.is_mutable and type(args[0]) is torch.Tensor and "out" not in kwargs
        if mixed or changes_host or kwargs.get("generator"):
            raise RuntimeError(f"{operation} mixes the CPU and the GPU")
    if waits:
        tally.note_wait()
    tally.operations += not operation.is_view and not name.startswith(_NO_KERNEL)

    result = _compute(operation, *pytree.tree_map_only(GpuTensor, lambda tensor: tensor.host_values, (args, kwargs)))
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        if torch.Tag.inplace_view in operation.tags:
            return_and_correct_aliasing(operation, args, kwargs, GpuTensor(result))
        return kwargs.get("out", args[0])
    return pytree.tree_map_only(torch.Tensor, GpuTensor, result) if ends_on_gpu else result


def _compute(operation, args, kwargs):
    with torch._C._DisableAutocast():
        return operation(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))


class _EveryOperation(TorchDispatchMode):
    """Also those that make a tensor, and so have none to dispatch on."""

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _attention(query, key, value, attn_mask=None, scale=None, **_):
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value


def _gradient(loss, leaf):
    loss.backward()
    return (leaf.grad,)


@contextmanager
def pretend_gpu():
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_swap_module_params_on_conversion(True)
    devices.join_processes(on_gpu=False)  # Accelerate keeps its first answer
    processes = SimpleNamespace(device=GPU, process_index=0, num_processes=1)
    event = SimpleNamespace(query=lambda: True, synchronize=tally.note_wait)
    answers = {
        "is_available": True,
        "device_count": 1,
        "_lazy_init": None,
        "manual_seed": None,
        "get_rng_state": None,
        "set_rng_state": None,
        "is_current_stream_capturing": False,
        "get_device_name": "pretend GPU",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=80 * 2**30, major=9, minor=0),
        "current_stream": SimpleNamespace(record_event=lambda: event),
    }
    tensor, loader, swap = torch.tensor, workers.DataLoader, torch.utils.swap_tensors
    with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(enabled=False), _EveryOperation():
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(devices, "join_processes", lambda _: processes)
        patch.setattr(workers, "DataLoader", lambda *args, **kwargs: loader(*args, **kwargs | {"pin_memory": False}))
        patch.setattr(torch, "tensor", lambda *args, device=None, **kwargs: tensor(*args, **kwargs).to(device))
        # A module that is already on the GPU keeps its parameters, as on a real one.
        patch.setattr(torch.utils, "swap_tensors", lambda old, new: old.device == new.device or swap(old, new))
        patch.setattr(torch.autograd, "grad", _gradient)
        patch.setattr(F, "scaled_dot_product_attention", _attention)
        yield
