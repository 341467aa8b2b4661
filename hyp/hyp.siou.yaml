# SIoU (arXiv 2205.12740): 1 - IoU, plus a distance cost that depends on the angle, and a shape cost.
iou_type: siou
