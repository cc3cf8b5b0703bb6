"""What all of TensorFlow's operations need: arrays, nests, and one layer on the runner."""
