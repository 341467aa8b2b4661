# Coordinate attention, at the end of the backbone.
base: yolov5s.yaml
edits:
  - {before: SPPF, module: CoordAtt}
