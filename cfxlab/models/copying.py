"""Copy users' modules, so that cfxlab never modifies the originals."""

import copy
import types
from typing import Any

import torch
from torch import Tensor, fx, nn

from cfxlab.errors import require

TORCHSCRIPT_HINT = "Pass the nn.Module that it was made from, or a program made with torch.export."
# `Module.compile` and Lightning set these attributes, which refer to the original module.
RESET_ATTRIBUTES = ("_compiled_call_impl", "_trainer")


def refuse_torchscript(module: nn.Module) -> None:
    """Raise a `UserError` if `module` or one of its submodules is TorchScript."""
    require(
        not any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()),
        f"The model is or contains a TorchScript module, which cfxlab does not support. {TORCHSCRIPT_HINT}",
    )


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DistributedDataParallel, AveragedModel or `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | torch.optim.swa_utils.AveragedModel):
        return unwrap_module(module.module)
    original = dict(module.named_children()).get("_orig_mod")
    return module if original is None else unwrap_module(original)


@torch.inference_mode(False)
@torch.no_grad()
def copy_module[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return a deep copy that supports autograd, without the wrappers that `unwrap_module` removes.

    It also handles what `copy.deepcopy` rejects: pruned weights and stored activations are detached, and an attribute
    that can't be copied, such as a lock or an open file, is shared with the original.
    """
    refuse_torchscript(module)
    layers = list(module.modules())
    # A GraphModule keeps part of its state outside its attributes, and implements its own deep copy.
    plain_layers = [
        layer for layer in layers if unwrap_module(layer) is layer and not isinstance(layer, fx.GraphModule)
    ]
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in plain_layers}
    wrapped_modules = {id(layer): unwrap_module(layer) for layer in layers if unwrap_module(layer) is not layer}
    memo |= {wrapper_id: copy.deepcopy(wrapped, memo) for wrapper_id, wrapped in wrapped_modules.items()}
    for layer in reversed(plain_layers):  # children first
        state = {name: None if name in RESET_ATTRIBUTES else value for name, value in vars(layer).items()}
        vars(memo[id(layer)]).update({name: _copy_attribute(value, memo) for name, value in state.items()})
    return copy.deepcopy(module, memo)


def _copy_attribute(value: Any, memo: dict[int, Any]) -> Any:
    """Copy one attribute value. `memo` is the memo dictionary of `copy.deepcopy`."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return memo.setdefault(id(value), value.detach().clone())
    if isinstance(value, types.FunctionType):
        return _rebind_function(value, memo)
    if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):  # children, buffers and hooks
        copied = type(value)()
        memo[id(value)] = copied
        copied.update({key: _copy_attribute(item, memo) for key, item in value.items()})
        return copied
    memo_size = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > memo_size:  # discard the incomplete copies
            memo.popitem()
        return value


def _rebind_function(function: types.FunctionType, memo: dict[int, Any]) -> Any:
    """Copy a hook or a patched `forward`, so that its references to the original layers point to the copied ones."""
    if uncompiled := getattr(function, "_torchdynamo_orig_callable", None):
        return _copy_attribute(uncompiled, memo)

    def rebind_value(value: Any) -> Any:
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        return copy.deepcopy(value, memo) if isinstance(owner, nn.Module) and id(owner) in memo else value

    def rebind_cell(cell: types.CellType) -> types.CellType:
        if cell == types.CellType() or (contents := rebind_value(cell.cell_contents)) is cell.cell_contents:
            return cell
        return types.CellType(contents)

    namespace = function.__globals__
    used_globals = {name: namespace[name] for name in function.__code__.co_names if name in namespace}
    new_globals = {name: copied for name, value in used_globals.items() if (copied := rebind_value(value)) is not value}
    rebound = types.FunctionType(
        function.__code__,
        namespace | new_globals if new_globals else namespace,
        function.__name__,
        tuple(map(rebind_value, function.__defaults__ or ())),
        tuple(map(rebind_cell, function.__closure__ or ())),
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    rebound.__qualname__ = function.__qualname__
    vars(rebound).update(vars(function))
    return rebound
