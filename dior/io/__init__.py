"""Files in and out, shared by `dior` and `biasselect`. Nothing here imports torch."""
