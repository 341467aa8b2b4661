# YOLOv3 with spatial pyramid pooling before each of its three outputs.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
anchors:  # width, height pairs in pixels, a line for each level
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

# A row is [from, repeats, module, arguments]. Its comment is its number, and its stride where that changes.
backbone:
  - [-1, 1, Conv, [32, 3, 1]]                 # 0, stride 1
  - [-1, 1, Conv, [64, 3, 2]]                 # 1, stride 2
  - [-1, 1, Bottleneck, [64]]                 # 2
  - [-1, 1, Conv, [128, 3, 2]]                # 3, stride 4
  - [-1, 2, Bottleneck, [128]]                # 4
  - [-1, 1, Conv, [256, 3, 2]]                # 5, stride 8
  - [-1, 8, Bottleneck, [256]]                # 6
  - [-1, 1, Conv, [512, 3, 2]]                # 7, stride 16
  - [-1, 8, Bottleneck, [512]]                # 8
  - [-1, 1, Conv, [1024, 3, 2]]               # 9, stride 32
  - [-1, 4, Bottleneck, [1024]]               # 10

head:
  - [-1, 1, Bottleneck, [1024, false]]        # 11
  - [-1, 1, SPP, [512, [5, 9, 13]]]           # 12
  - [-1, 1, Conv, [1024, 3, 1]]               # 13
  - [-1, 1, Conv, [512, 1, 1]]                # 14
  - [-1, 1, Conv, [1024, 3, 1]]               # 15, output
  - [-2, 1, Conv, [256, 1, 1]]                # 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 17, stride 16
  - [[-1, 8], 1, Concat, [1]]                 # 18
  - [-1, 1, Bottleneck, [512, false]]         # 19
  - [-1, 1, SPP, [256, [5, 9, 13]]]           # 20
  - [-1, 1, Conv, [512, 3, 1]]                # 21
  - [-1, 1, Conv, [256, 1, 1]]                # 22
  - [-1, 1, Conv, [512, 3, 1]]                # 23, output
  - [-2, 1, Conv, [128, 1, 1]]                # 24
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 25, stride 8
  - [[-1, 6], 1, Concat, [1]]                 # 26
  - [-1, 1, Bottleneck, [256, false]]         # 27
  - [-1, 1, SPP, [128, [5, 9, 13]]]           # 28
  - [-1, 1, Conv, [256, 3, 1]]                # 29
  - [-1, 1, Conv, [128, 1, 1]]                # 30
  - [-1, 1, Conv, [256, 3, 1]]                # 31, output
  - [[31, 23, 15], 1, Detect, [nc, anchors]]  # 32
