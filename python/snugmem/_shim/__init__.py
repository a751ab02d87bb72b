"""The C++ allocator that PyTorch calls, and the means to build it for each PyTorch version."""
