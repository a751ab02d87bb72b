"""Tests of snugmem under PyTorch and CuPy, on an NVIDIA GPU."""
