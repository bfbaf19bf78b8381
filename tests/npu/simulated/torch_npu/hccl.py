"""An `hccl` backend that copies to the host and calls gloo. Like HCCL, it refuses CPU tensors."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _on_host(tensors):
    if any(tensor.device.type != "npu" for tensor in tensors):
        raise RuntimeError("HCCL takes NPU tensors only")
    return [tensor.detach().cpu() for tensor in tensors]


def _copied_back(tensors, copies):
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.detach().copy_(copy)
    return _done(tensors)


class ProcessGroupHCCL(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.timeout = timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.GLOO, self._gloo)

    def getBackendName(self):
        return "hccl"

    def allreduce(self, tensors, opts=None):
        copies, opts = _on_host(tensors), opts or dist.AllreduceOptions()
        is_mean = opts.reduceOp == dist.ReduceOp.AVG
        self._gloo.allreduce(copies, dist.AllreduceOptions() if is_mean else opts).wait()
        return _copied_back(tensors, [copy.div_(self.size()) for copy in copies] if is_mean else copies)

    def broadcast(self, tensors, opts=None):
        copies = _on_host(tensors)
        self._gloo.broadcast(copies, opts or dist.BroadcastOptions()).wait()
        return _copied_back(tensors, copies)

    def allgather(self, outputs, inputs, opts=None):
        copies = _on_host(outputs[0])
        self._gloo.allgather([copies], _on_host(inputs)).wait()
        return _copied_back(outputs[0], copies)

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape).unbind())], [tensor])

    _allgather_base = all_gather_single

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        return _done([])


dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
