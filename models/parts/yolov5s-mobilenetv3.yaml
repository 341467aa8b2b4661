# MobileNetV3-Small with its ImageNet weights. Needs the extra "backbones".
base: yolov5s.yaml
edits:
  - {backbone: timm/mobilenetv3_small_100.lamb_in1k}
