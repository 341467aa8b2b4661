# CIoU (arXiv 1911.08287): DIoU, plus the difference in proportions. This is the default loss.
iou_type: ciou
