# EIoU (arXiv 2101.08158): DIoU, plus the differences in width and in height.
iou_type: eiou
