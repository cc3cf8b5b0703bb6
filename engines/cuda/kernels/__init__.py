"""The device code. Each kernel is a Python function that is traced once; sizes and addresses come from its job."""
