"""Writing a network as an ONNX file."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.core.extras import require
from lightning_models.core.reporting import logging_at
from lightning_models.files.atomic import atomic_write
from lightning_models.files.remote import Location

_OPSET = 18


@dataclass(frozen=True)
class Graph:
    """What a model exports."""

    function: Callable[..., Tensor]
    inputs: Mapping[str, tuple[Tensor, Mapping[int, str]]]
    """For each name an example, and the names of its free axes. A free axis must be longer than one in the example."""
    output: str
    metadata: Mapping[str, Any]
    """Each value is stored as JSON."""


class _Holder(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def write_onnx(graph: Graph, owner: nn.Module, path: Location) -> None:
    """`owner` holds the weights that the graph's function uses."""
    require("onnxscript", "onnx")
    examples, axes = zip(*graph.inputs.values(), strict=True)
    # They list each operator of torchvision that is missing, and each constant that is not folded.
    levels = dict.fromkeys(("torch.onnx", "onnxscript", "onnx_ir"), logging.ERROR)
    with logging_at(levels), warnings.catch_warnings(action="ignore"), kernels.default_convolutions():
        program: Any = torch.onnx.export(
            _Holder(owner, graph.function).eval(),
            examples,
            input_names=list(graph.inputs),
            output_names=[graph.output],
            dynamic_shapes=(tuple(map(dict, axes)),),
            opset_version=_OPSET,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():  # They hold stack traces, with this machine's paths.
        node.metadata_props.clear()
    program.model.metadata_props.update({name: json.dumps(value) for name, value in graph.metadata.items()})
    with atomic_write(path) as stream:
        stream.write(program.model_proto.SerializeToString())
