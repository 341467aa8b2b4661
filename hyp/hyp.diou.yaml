# DIoU (arXiv 1911.08287): 1 - IoU, plus the distance between the centres.
iou_type: diou
