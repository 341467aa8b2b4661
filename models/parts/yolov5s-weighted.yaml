# BiFPN: learned weights wherever features are joined, and a link from the backbone to the stride-16 output.
base: yolov5s.yaml
edits:
  - {replace: 19, from: [-1, 14, 6]}
  - {replace: Concat, module: WeightedConcat}
