"""What ``rnnl.enable("keras")`` runs."""
