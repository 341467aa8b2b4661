# Four changes that papers on YOLOv5 often make. The baseline is what the other flags of compare.py give.
combine: all  # alone: one at a time; cumulative: each on top of those before it; all: every combination
changes:
  CA: {edits: yolov5s-coordatt.yaml}  # edits fit a model of any size
  BiFPN: {edits: yolov5s-weighted.yaml}
  SimOTA: {assigner: simota}
  EIoU: {iou_type: eiou}
