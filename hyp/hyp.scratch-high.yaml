# The strongest augmentation, for large models. Other keys are as in hyp.scratch-low.yaml.

iou_type: ciou  # [alpha_][focal_]BASE: see docs/losses.md
# alpha: 3
# iou_gamma: 0.5

recipe: v6.1
lrf: 0.1
cls: 0.3
obj: 0.7
scale: 0.9
mixup: 0.1
copy_paste: 0.1  # needs polygon labels
