"""A scan as a plain loop in PyTorch's operators, for the tools and the gradients that must see those.

``loop`` runs any step. That is the user's own cell (``cells``) under a tool that is known when Scan is called. Higher
and batched ``gradients`` are only known in backward, when the cell may have changed, so they ``replay`` the recorded
step. Only the second derivative of an ``autograd.Function`` needs the cell again, from the call's ``origin``.
"""
