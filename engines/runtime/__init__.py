"""What every back end stands on: engines, streams, memory, the host, the driver, and the form of a plan."""
