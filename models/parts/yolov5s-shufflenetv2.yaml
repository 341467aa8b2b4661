# ShuffleNetV2 with its ImageNet weights. Needs the extra "backbones".
base: yolov5s.yaml
edits:
  - {backbone: torchvision/shufflenet_v2_x1_0}
