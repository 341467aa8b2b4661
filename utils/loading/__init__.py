"""From a checked split to training batches: the image store, augmentation and warps."""
