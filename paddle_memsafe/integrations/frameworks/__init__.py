"""The adapters that `watch` needs too: for Paddle, PyTorch and OpenMMLab."""
