"""The GPU back end.

``kernels`` has the device code, ``plan`` lists a call's launches, and ``entry`` puts them on a stream. Only
``rnnl.engines.memory.driver`` talks to the driver.
"""
