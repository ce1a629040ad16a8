"""Import the libraries that only some models need, and recognize their models without importing them."""

import importlib
from types import ModuleType

from cfxlab.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise a `UserError` that says how to install it.

    Args:
        module: The name of the module.
        extra: The cfxlab extra that installs it.
        purpose: The subject of the error message, such as "An ONNX file".
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module}. Install it with: pip install 'cfxlab[{extra}]'") from error


def is_transformers_model(network: object) -> bool:
    """Return whether `network` is a model of the transformers library."""
    return any(cls.__module__ == "transformers.modeling_utils" for cls in type(network).__mro__)


def is_peft_model(network: object) -> bool:
    """Return whether `network` is a `peft.PeftModel`."""
    return any(cls.__module__ == "peft.peft_model" for cls in type(network).__mro__)
