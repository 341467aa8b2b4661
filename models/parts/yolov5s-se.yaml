# Squeeze and excitation, at the end of the backbone.
base: yolov5s.yaml
edits:
  - {before: SPPF, module: SE}
