"""The processor: its instruction sets, and the way from LLVM IR to code that runs on it."""
