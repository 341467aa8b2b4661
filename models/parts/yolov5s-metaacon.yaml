# A learned activation in every Conv, which also adapts to the image.
base: yolov5s.yaml
activation: MetaAconC
