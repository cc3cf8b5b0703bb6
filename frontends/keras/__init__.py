"""What ``rnnl.enable("keras")`` runs.

Importing this raises if Keras' insides are not as expected. ``enable`` then warns, and leaves Keras as it is.
"""

import inspect

import keras

from rnnl.base.errors import Unimplemented
from rnnl.frontends.shared.packages import release_of, require_release

_LEAST = (3, 10)  # the oldest that is tested; up to 3.8, dropout masks were applied in other ways
_PARAMETERS = ["self", "sequences", "initial_state", "mask", "training"]


def _check_insides() -> None:
    require_release(keras, _LEAST, 'enable("keras")')
    loops = [vars(layer).get("inner_loop") for layer in (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)]
    are_known = all(callable(loop) and list(inspect.signature(loop).parameters) == _PARAMETERS for loop in loops)
    if release_of(keras)[0] != 3 or not are_known or not hasattr(keras.layers.RNN, "_maybe_config_dropout_masks"):
        raise Unimplemented(f"the recurrent layers of Keras {keras.__version__} differ from those that rnnl knows")


_check_insides()
