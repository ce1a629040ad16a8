"""Find the operators that a run uses and that another device lacks, without access to that device."""

import functools
from pathlib import Path

import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorRecorder(TorchDispatchMode):
    """A context manager that records the names of the operators that torch dispatches."""

    def __init__(self):
        super().__init__()
        self.used = set()
        self.unsupported_on_mps = set()  # calls whose shapes the MPS kernel rejects

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name()
        self.used.add(name)
        if "adaptive" in name and "backward" not in name:
            input_size = args[0].shape[-2:]
            output_size = args[1]
            if any(input_side % output_side for input_side, output_side in zip(input_size, output_size, strict=True)):
                self.unsupported_on_mps.add(f"{name} from {input_size} to {output_size}")
        return function(*args, **(kwargs or {}))

    @property
    def private(self):
        """The used operators that belong to oneDNN's private namespaces."""
        return {name for name in self.used if name.startswith(("mkldnn::", "onednn::"))}


@functools.cache
def find_operators_without_kernel(device):
    """Return the operators that have neither a kernel for `device` ("MPS" or "CUDA") nor a composite one."""
    table_path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].split("(")[0]: entry for entry in yaml.load(table_path.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        backends = {backend for key in entry.get("dispatch", ()) for backend in key.split(", ")}
        if "ufunc_inner_loop" in entry:
            backends.add("CUDA")  # generated, and so not listed
        if device in backends or any(backend.startswith("Composite") for backend in backends):
            return True
        return has_kernel(entries[entry["structured_delegate"]]) if "structured_delegate" in entry else not backends

    missing = {f"aten::{name}" for name, entry in entries.items() if not has_kernel(entry)}
    assert "aten::mkldnn_linear" in missing and "aten::mm" not in missing
    return missing
