"""An `hccl` backend that copies to the host and calls gloo.

Like the real one, it is a backend for NPU tensors inside torch's own process group. So that group refuses CPU tensors,
and hands a bound device on to every later group.
"""

import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

_LIBRARY = torch.library.Library("c10d", "IMPL")


def _collective(function):
    with warnings.catch_warnings(action="ignore"):  # Torch's own kernel would give gloo the device's tensors.
        _LIBRARY.impl(function.__name__, function, "PrivateUse1")


def _gloo(group):
    return dist.ProcessGroup.unbox(group)._get_backend(torch.device("npu"))


def _on_host(tensors):
    if any(tensor.device != torch.device("npu", torch.npu.current_device()) for tensor in tensors):
        raise RuntimeError("HCCL takes tensors on the process's own NPU only")
    return [tensor.detach().cpu() for tensor in tensors]


def _copied_back(tensors, copies):
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.detach().copy_(copy)
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()


@_collective
def allreduce_(tensors, group, operation, *_):
    copies, gloo, options = _on_host(tensors), _gloo(group), dist.AllreduceOptions()
    kind = dist.ReduceOp.RedOpType(operation.op())
    if kind in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
        raise RuntimeError("HCCL has no bitwise reductions")
    is_mean = kind == dist.ReduceOp.AVG
    options.reduceOp = dist.ReduceOp.SUM if is_mean else kind
    gloo.allreduce(copies, options).wait()
    return tensors, _copied_back(tensors, [copy.div_(gloo.size()) for copy in copies] if is_mean else copies)


@_collective
def broadcast_(tensors, group, root, *_):
    copies, options = _on_host(tensors), dist.BroadcastOptions()
    options.rootRank = root
    _gloo(group).broadcast(copies, options).wait()
    return tensors, _copied_back(tensors, copies)


def _gather(outputs, tensor, group):
    copies = _on_host(outputs)
    _gloo(group).allgather([copies], _on_host([tensor])).wait()
    return _copied_back(outputs, copies)


@_collective
def allgather_(outputs, inputs, group, *_):
    return outputs, _gather(outputs[0], inputs[0], group)


@_collective
def _allgather_base_(output, tensor, group, *_):
    return output, _gather(list(output.view(-1, *tensor.shape).unbind()), tensor, group)


dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
