# GhostNet with its ImageNet weights. Needs the extra "backbones".
base: yolov5s.yaml
edits:
  - {backbone: timm/ghostnet_100.in1k}
