# Alpha-CIoU (arXiv 2110.13675): CIoU with the IoU and each penalty raised to a power.
iou_type: alpha_ciou
# alpha: 3  # the power; above 1 it favours boxes that are nearly right
