"""TensorFlow's recurrent operations on NumPy arrays, with its argument names, order and defaults."""

from rnnl.base.errors import InvalidArguments as InvalidArgumentError
from rnnl.frontends.migrations import names as _pickles
from rnnl.frontends.tf.cells.base import MultiRNNCell, RNNCell
from rnnl.frontends.tf.cells.builtin import BasicLSTMCell, BasicRNNCell, GRUCell, LSTMCell, LSTMStateTuple
from rnnl.frontends.tf.cells.wrappers import DeviceWrapper, DropoutWrapper, ResidualWrapper
from rnnl.frontends.tf.cudnn.operations import CudnnGradients, CudnnOutputs, cudnn_rnn_backprop_v3, cudnn_rnn_v3
from rnnl.frontends.tf.cudnn.params import (
    CudnnCanonical,
    cudnn_rnn_canonical_to_params,
    cudnn_rnn_params_size,
    cudnn_rnn_params_to_canonical,
)
from rnnl.frontends.tf.loops.backend import rnn
from rnnl.frontends.tf.loops.dynamic import bidirectional_dynamic_rnn, dynamic_rnn
from rnnl.frontends.tf.loops.gradients import vjp
from rnnl.frontends.tf.stepping.tensor_array import TensorArray, tensor_array_grad

__all__ = [
    "BasicLSTMCell",
    "BasicRNNCell",
    "CudnnCanonical",
    "CudnnGradients",
    "CudnnOutputs",
    "DeviceWrapper",
    "DropoutWrapper",
    "GRUCell",
    "InvalidArgumentError",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "RNNCell",
    "ResidualWrapper",
    "TensorArray",
    "bidirectional_dynamic_rnn",
    "cudnn_rnn_backprop_v3",
    "cudnn_rnn_canonical_to_params",
    "cudnn_rnn_params_size",
    "cudnn_rnn_params_to_canonical",
    "cudnn_rnn_v3",
    "dynamic_rnn",
    "rnn",
    "tensor_array_grad",
    "vjp",
]

_pickles.publish(__name__)
