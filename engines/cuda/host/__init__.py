"""The host's side of a call. Python would outlast a small call, so it is built with the CPU engine's tools."""
