# Wise-IoU v3 (arXiv 2301.10051): ordinary boxes weigh more than the best ones and the outliers.
iou_type: wiou
