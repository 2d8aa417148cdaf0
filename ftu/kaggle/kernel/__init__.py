"""The part of ftu that runs inside a Kaggle kernel, under the scripts in `kernels/`."""
