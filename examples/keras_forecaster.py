"""An ordinary Keras forecaster, which never names rnnl. Compare the two:

    python examples/keras_forecaster.py
    rnnl exec --report examples/keras_forecaster.py

It needs Keras and one of its back ends: pip install ".[keras]" jax, and set KERAS_BACKEND=jax.
"""

import argparse
import time

import keras
import numpy as np

PAST, FUTURE = 96, 24  # hours

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=8)
epochs = parser.parse_args().epochs
keras.utils.set_random_seed(0)

# A made-up demand for power, with a daily and a weekly rhythm.
hours = np.arange(2400)
demand = np.sin(2 * np.pi * hours / 24) + 0.5 * np.sin(2 * np.pi * hours / 168) + np.random.normal(0, 0.1, len(hours))
windows = np.lib.stride_tricks.sliding_window_view(demand.astype(np.float32), PAST + FUTURE)
train, test = windows[:1600], windows[1600 + PAST + FUTURE :]

model = keras.Sequential([keras.Input((PAST, 1)), keras.layers.LSTM(64), keras.layers.Dense(FUTURE)])
model.compile(keras.optimizers.Adam(3e-3), "mse")

start = time.perf_counter()
model.fit(train[:, :PAST, None], train[:, PAST:], batch_size=32, epochs=epochs, verbose=0)
print(f"training: {time.perf_counter() - start:.1f} s")

forecast = model.predict(test[:, :PAST, None], verbose=0)
print(f"error of the forecast: {np.abs(forecast - test[:, PAST:]).mean():.4f}")
print(f"error of repeating the last day: {np.abs(test[:, PAST - FUTURE : PAST] - test[:, PAST:]).mean():.4f}")
