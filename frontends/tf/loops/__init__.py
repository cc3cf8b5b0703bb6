"""``dynamic_rnn``, ``bidirectional_dynamic_rnn``, ``keras.backend.rnn``, and their gradients."""
