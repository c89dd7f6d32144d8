"""The device that the tests in `tests/gpu` run on."""

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
