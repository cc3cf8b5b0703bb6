"""Every private name of PyTorch's that this front end imports. Any release may move or drop one.

Most are the objects themselves, so a call pays for no wrapper, and Dynamo recognizes them. ``test_internals.py`` names
those that a release lacks, and lists the private attributes that must be read where they are used.
"""

# mypy: implicit-reexport, disable-error-code="attr-defined"
# ruff: noqa: F401

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import _VF, _check, _neg_view
from torch._C import (
    DisableTorchFunction,
    DispatchKey,
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _disabled_torch_function_impl,
    _dispatch_tls_is_dispatch_key_included,
    _get_cublas_allow_tf32,
    _get_cudnn_allow_tf32,
    _get_cudnn_enabled,
    _has_storage,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
    _set_grad_enabled,
    _will_engine_execute_node,
)
from torch._C._autograd import _saved_tensors_hooks_set_tracing
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu
from torch._C._functorch import (
    TransformType,
    _is_vmap_fallback_enabled,
    _set_vmap_fallback_enabled,
    get_interpreter_stack,
    is_batchedtensor,
    is_legacy_batchedtensor,
)
from torch._decomp import core_aten_decompositions
from torch._decomp.decompositions import gru_cell_data, lstm_cell, rnn_cell_data
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._library.custom_ops import CustomOpDef
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.amp import _enter_autocast, _exit_autocast
from torch.autograd import _is_checkpoint_valid
from torch.jit._builtins import _get_builtin_table
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

# The releases from 2.5 on do not all have the names below.

with contextlib.suppress(ImportError):  # only used where versions.JOINS_GRAPHS
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper


def _any_requires_grad(*values: Any) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)
fp32_precision: Any = getattr(torch._C, "_get_fp32_precision_getter", None)  # of a back end and an operator
storage_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)
_top_saved_tensors_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)

LIBRARY_PATH = torch._C.__file__  # of the extension module, through which PyTorch's OpenMP runtime is found


def may_have_saved_tensor_hooks() -> bool:
    """Whether hooks on saved tensors are active. True on a release that cannot tell."""
    return _top_saved_tensors_hooks is None or _top_saved_tensors_hooks(False) is not None


def hide_from_dynamo(function: Callable[..., Any]) -> bool:
    """Whether this release could mark a function so that Dynamo skips it, and all that it calls."""
    if not hasattr(eval_frame, "_FrameExecStrategy"):
        return False
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return True


def hide_frames_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then never starts a graph in this function, but still reads it as part of a caller's."""
    if not hide_from_dynamo(function):
        eval_frame.skip_code(function.__code__)


def current_cuda_stream(index: int) -> int:
    """Its address. ``torch.cuda.current_stream`` would build an object for it, in Python, at every call."""
    return torch._C._cuda_getCurrentRawStream(index)
