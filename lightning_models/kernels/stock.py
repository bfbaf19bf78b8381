"""Whether a tuned path may read a module's weights in place of calling it."""

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def parts_of(*modules: nn.Module) -> list[nn.Module]:
    """What `modules()` gives, in another order. That builds every name, which a short call would feel."""
    found, seen = list(modules), set(modules)
    for module in found:
        for part in module._modules.values():
            if part is not None and part not in seen:
                seen.add(part)
                found.append(part)
    return found


def is_stock(*modules: nn.Module) -> bool:
    """Whether all their parts are of our classes or `torch.nn`'s, with no hook and no method replaced.

    Pruning adds a hook, and parametrisations and adapters bring a class of their own.
    """
    if any(getattr(torch_module, f"_global{name}") for name in _HOOKS):
        return False
    return all(map(_is_unchanged, parts_of(*modules)))


def _is_unchanged(part: nn.Module) -> bool:
    has_hook = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
    is_known = type(part).__module__.startswith(("lightning_models.", "torch.nn.modules."))
    return is_known and not has_hook and "forward" not in vars(part) and "attend" not in vars(part)
