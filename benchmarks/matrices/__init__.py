"""The parts of the race in matrix_states.py."""
