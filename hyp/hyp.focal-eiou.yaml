# Focal-EIoU (arXiv 2101.08158): EIoU weighted by a power of the IoU, so that poor boxes count for less.
iou_type: focal_eiou
# iou_gamma: 0.5  # the power
