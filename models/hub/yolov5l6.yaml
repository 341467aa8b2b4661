# YOLOv5, large, for images of about 1280 px: a fourth output at stride 64.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
anchors:  # width, height pairs in pixels, a line for each level
  - [19, 27, 44, 40, 38, 94]
  - [96, 68, 86, 152, 180, 137]
  - [140, 301, 303, 264, 238, 542]
  - [436, 615, 739, 380, 925, 792]

# A row is [from, repeats, module, arguments]. Its comment is its number, and its stride where that changes.
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]                  # 0, stride 2
  - [-1, 1, Conv, [128, 3, 2]]                    # 1, stride 4
  - [-1, 3, C3, [128]]                            # 2
  - [-1, 1, Conv, [256, 3, 2]]                    # 3, stride 8
  - [-1, 6, C3, [256]]                            # 4
  - [-1, 1, Conv, [512, 3, 2]]                    # 5, stride 16
  - [-1, 9, C3, [512]]                            # 6
  - [-1, 1, Conv, [768, 3, 2]]                    # 7, stride 32
  - [-1, 3, C3, [768]]                            # 8
  - [-1, 1, Conv, [1024, 3, 2]]                   # 9, stride 64
  - [-1, 3, C3, [1024]]                           # 10
  - [-1, 1, SPPF, [1024, 5]]                      # 11

head:
  - [-1, 1, Conv, [768, 1, 1]]                    # 12
  - [-1, 1, nn.Upsample, [None, 2, nearest]]      # 13, stride 32
  - [[-1, 8], 1, Concat, [1]]                     # 14
  - [-1, 3, C3, [768, false]]                     # 15
  - [-1, 1, Conv, [512, 1, 1]]                    # 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]      # 17, stride 16
  - [[-1, 6], 1, Concat, [1]]                     # 18
  - [-1, 3, C3, [512, false]]                     # 19
  - [-1, 1, Conv, [256, 1, 1]]                    # 20
  - [-1, 1, nn.Upsample, [None, 2, nearest]]      # 21, stride 8
  - [[-1, 4], 1, Concat, [1]]                     # 22
  - [-1, 3, C3, [256, false]]                     # 23, output
  - [-1, 1, Conv, [256, 3, 2]]                    # 24, stride 16
  - [[-1, 20], 1, Concat, [1]]                    # 25
  - [-1, 3, C3, [512, false]]                     # 26, output
  - [-1, 1, Conv, [512, 3, 2]]                    # 27, stride 32
  - [[-1, 16], 1, Concat, [1]]                    # 28
  - [-1, 3, C3, [768, false]]                     # 29, output
  - [-1, 1, Conv, [768, 3, 2]]                    # 30, stride 64
  - [[-1, 12], 1, Concat, [1]]                    # 31
  - [-1, 3, C3, [1024, false]]                    # 32, output
  - [[23, 26, 29, 32], 1, Detect, [nc, anchors]]  # 33
