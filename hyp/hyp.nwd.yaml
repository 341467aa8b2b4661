# NWD (arXiv 2110.13389): a distance in pixels in place of the IoU, for tiny objects.
iou_type: nwd
# nwd_pixels: 12.8  # the typical size of your objects, at --imgsz
