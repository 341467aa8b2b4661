# A head with separate branches for boxes and classes.
base: yolov5s.yaml
edits:
  - {replace: Detect, module: DecoupledDetect}
