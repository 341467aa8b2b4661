# yolov5s with outputs at strides 8 and 16 only, for data without large objects.
nc: 80
depth_multiple: 0.33
width_multiple: 0.5
anchors: 3  # for each level; fitted to the labels when training starts

# A row is [from, repeats, module, arguments]. Its comment is its number, and its stride where that changes.
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]              # 0, stride 2
  - [-1, 1, Conv, [128, 3, 2]]                # 1, stride 4
  - [-1, 3, C3, [128]]                        # 2
  - [-1, 1, Conv, [256, 3, 2]]                # 3, stride 8
  - [-1, 6, C3, [256]]                        # 4
  - [-1, 1, Conv, [512, 3, 2]]                # 5, stride 16
  - [-1, 9, C3, [512]]                        # 6
  - [-1, 1, Conv, [1024, 3, 2]]               # 7, stride 32
  - [-1, 3, C3, [1024]]                       # 8
  - [-1, 1, SPPF, [1024, 5]]                  # 9

head:
  - [-1, 1, Conv, [512, 1, 1]]                # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 11, stride 16
  - [[-1, 6], 1, Concat, [1]]                 # 12
  - [-1, 3, C3, [512, false]]                 # 13
  - [-1, 1, Conv, [256, 1, 1]]                # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 15, stride 8
  - [[-1, 4], 1, Concat, [1]]                 # 16
  - [-1, 3, C3, [256, false]]                 # 17, output
  - [-1, 1, Conv, [256, 3, 2]]                # 18, stride 16
  - [[-1, 14], 1, Concat, [1]]                # 19
  - [-1, 3, C3, [512, false]]                 # 20, output
  - [[17, 20], 1, Detect, [nc, anchors]]      # 21
