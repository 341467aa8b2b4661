# yolov5l with five outputs, up to stride 128, for very large images.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
anchors: 3  # for each level; fitted to the labels when training starts

# A row is [from, repeats, module, arguments]. Its comment is its number, and its stride where that changes.
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]                      # 0, stride 2
  - [-1, 1, Conv, [128, 3, 2]]                        # 1, stride 4
  - [-1, 3, C3, [128]]                                # 2
  - [-1, 1, Conv, [256, 3, 2]]                        # 3, stride 8
  - [-1, 6, C3, [256]]                                # 4
  - [-1, 1, Conv, [512, 3, 2]]                        # 5, stride 16
  - [-1, 9, C3, [512]]                                # 6
  - [-1, 1, Conv, [768, 3, 2]]                        # 7, stride 32
  - [-1, 3, C3, [768]]                                # 8
  - [-1, 1, Conv, [1024, 3, 2]]                       # 9, stride 64
  - [-1, 3, C3, [1024]]                               # 10
  - [-1, 1, Conv, [1280, 3, 2]]                       # 11, stride 128
  - [-1, 3, C3, [1280]]                               # 12
  - [-1, 1, SPPF, [1280, 5]]                          # 13

head:
  - [-1, 1, Conv, [1024, 1, 1]]                       # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]          # 15, stride 64
  - [[-1, 10], 1, Concat, [1]]                        # 16
  - [-1, 3, C3, [1024, false]]                        # 17
  - [-1, 1, Conv, [768, 1, 1]]                        # 18
  - [-1, 1, nn.Upsample, [None, 2, nearest]]          # 19, stride 32
  - [[-1, 8], 1, Concat, [1]]                         # 20
  - [-1, 3, C3, [768, false]]                         # 21
  - [-1, 1, Conv, [512, 1, 1]]                        # 22
  - [-1, 1, nn.Upsample, [None, 2, nearest]]          # 23, stride 16
  - [[-1, 6], 1, Concat, [1]]                         # 24
  - [-1, 3, C3, [512, false]]                         # 25
  - [-1, 1, Conv, [256, 1, 1]]                        # 26
  - [-1, 1, nn.Upsample, [None, 2, nearest]]          # 27, stride 8
  - [[-1, 4], 1, Concat, [1]]                         # 28
  - [-1, 3, C3, [256, false]]                         # 29, output
  - [-1, 1, Conv, [256, 3, 2]]                        # 30, stride 16
  - [[-1, 26], 1, Concat, [1]]                        # 31
  - [-1, 3, C3, [512, false]]                         # 32, output
  - [-1, 1, Conv, [512, 3, 2]]                        # 33, stride 32
  - [[-1, 22], 1, Concat, [1]]                        # 34
  - [-1, 3, C3, [768, false]]                         # 35, output
  - [-1, 1, Conv, [768, 3, 2]]                        # 36, stride 64
  - [[-1, 18], 1, Concat, [1]]                        # 37
  - [-1, 3, C3, [1024, false]]                        # 38, output
  - [-1, 1, Conv, [1024, 3, 2]]                       # 39, stride 128
  - [[-1, 14], 1, Concat, [1]]                        # 40
  - [-1, 3, C3, [1280, false]]                        # 41, output
  - [[29, 32, 35, 38, 41], 1, Detect, [nc, anchors]]  # 42
