"""The private names of PyTorch's that the front end uses. These tests read its source, as an import might fail."""

import ast
import functools
import importlib
import re
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[3] / "frontends" / "torch"
INTERNALS = FOLDER / "support" / "internals.py"

# Read where they are used, as they belong to an object, change, or depend on how PyTorch was built.
ATTRIBUTES = """
    Tensor._use_count Tensor._is_view Tensor._is_zerotensor Tensor._version UntypedStorage._cdata
    autograd.forward_ad._current_level
    autograd.function.BackwardCFunction._input_metadata autograd.function.BackwardCFunction._set_sequence_nr
    nn.Module._apply nn.Module._call_impl nn.Module._load_from_state_dict nn.RNNBase._update_flat_weights
    nn.modules.batchnorm._BatchNorm ops.aten._assert_scalar ops.aten.add.Tensor._schema
"""


def exists(module, path):
    try:
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def test_this_release_has_every_private_name():
    imports = [node for node in ast.parse(INTERNALS.read_text()).body if isinstance(node, ast.ImportFrom)]
    names = [(node.module, alias.name) for node in imports for alias in node.names]
    names += [("torch", path) for path in ATTRIBUTES.split()]
    if torch.__version__ >= "2.13":
        names.append(("torch._higher_order_ops.wrap", "dynamo_bypassing_wrapper"))
    missing = [f"{module}.{path}" for module, path in names if not exists(module, path)]
    assert not missing, f"PyTorch {torch.__version__} lacks {', '.join(missing)}"


def test_no_other_file_imports_a_private_name():
    private = re.compile(r"""(?<![\w."'])torch(\.utils)?\._[a-zA-Z]|^from torch\S* import (\(\s+)?_""", re.MULTILINE)
    users = {path.name for path in FOLDER.rglob("*.py") if private.search(path.read_text())}
    assert users == {INTERNALS.name}
