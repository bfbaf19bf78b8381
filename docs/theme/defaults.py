"""Makes the reference show a default's value, such as 4, where the source has its name, such as `Search.beam`."""

import inspect
import pkgutil
from typing import Any

import griffe


class DefaultValues(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.name != "__init__" or not any(isinstance(one.default, griffe.Expr) for one in func.parameters):
            return
        real = inspect.signature(pkgutil.resolve_name(func.path)).parameters
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.Expr):
                parameter.default = repr(real[parameter.name].default)
