"""The PaddlePaddle backend and its cases."""
