"""Compiles one kernel with whatever is installed. It needs neither a driver nor the packages of the tests."""

from rnnl.engines.cuda.kernels import copy
from rnnl.engines.cuda.plan.compiler import Recipe, compiled

if __name__ == "__main__":
    assert ".entry" in compiled(Recipe(copy.copy), 90).ptx
    print("compiled a kernel for sm_90")
