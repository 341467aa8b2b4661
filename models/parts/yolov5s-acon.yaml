# A learned activation in every Conv.
base: yolov5s.yaml
activation: AconC
