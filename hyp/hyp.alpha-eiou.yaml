# Alpha-EIoU: EIoU (arXiv 2101.08158) with the IoU and each penalty raised to a power (arXiv 2110.13675).
iou_type: alpha_eiou
# alpha: 3  # the power; above 1 it favours boxes that are nearly right
