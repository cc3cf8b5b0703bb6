"""What the front ends share: checks of arguments, the Runner of layer stacks and the Scanner of traced cells."""
