"""Every operation in a plain PyTorch form, and its fast twins."""
