# Alpha-IoU (arXiv 2110.13675): 1 - IoU^alpha. Boxes that do not overlap their target get no gradient.
iou_type: alpha_iou
# alpha: 3  # the power; above 1 it favours boxes that are nearly right
# obj_target: powered  # objectness learns IoU^alpha, as in the authors' code
