# GIoU (arXiv 1902.09630): 1 - IoU, plus the empty share of the box around both.
iou_type: giou
