"""The GPU back end.

``kernels`` has the device code, and the modules here plan a call as a list of launches. None of them touches the
driver, which is ``rnnl.engines.memory.driver``'s job.
"""
