"""Extract the tensors from an NVIDIA StyleGAN2-ADA pickle, without running the source code that it embeds."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cfxlab.errors import UserError, summarize_error
from cfxlab.models.loading.placeholders import create_inert_type
from cfxlab.models.loading.unpickling import TensorUnpickler

MAX_MODULE_COUNT = 10_000


class _Fields(dict):
    """A module or an EasyDict, as the dictionary of its fields."""

    def __setstate__(self, state: dict) -> None:
        self.update(state)


class _AdaUnpickler(TensorUnpickler):
    def resolve_unknown_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "torch_utils.persistence._reconstruct_persistent_obj":
                return lambda metadata: _Fields(metadata["state"])
            case "dnnlib.util.EasyDict":
                return type("Fields", (_Fields,), {})
            case "dnnlib.tflib.network.Network":
                raise pickle.UnpicklingError("it is a TensorFlow pickle. Convert it with NVIDIA's legacy.py first")
        if module.startswith("torch.nn.modules."):
            return type("Fields", (_Fields,), {})
        if module.split(".")[0] == "numpy" or name in ("set", "encode"):
            return create_inert_type(module, name)
        return super().resolve_unknown_class(module, name)


def read_ada_pickle(path: Path) -> dict[str, Any]:
    """Return the generator's tensors by state-dict key, together with its settings, such as `conv_clamp`."""
    try:
        with path.open("rb") as file:
            snapshot = _AdaUnpickler(file).load()
        return dict(_iterate_fields(snapshot["G_ema"]))
    except Exception as error:
        message = f"Cannot read {path} as a StyleGAN2-ADA pickle with a G_ema: {summarize_error(error)}"
        raise UserError(message) from error


def _iterate_fields(root: dict) -> Iterator[tuple[str, Any]]:
    pending = [("", root)]
    for _ in range(MAX_MODULE_COUNT):
        if not pending:
            return
        prefix, module = pending.pop()
        for fields in (module, module["_parameters"], module["_buffers"]):
            yield from ((prefix + name, value) for name, value in fields.items())
        pending += [(f"{prefix}{name}.", child) for name, child in module["_modules"].items()]
    raise ValueError("its modules contain themselves")
