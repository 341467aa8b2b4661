# The default hyp. Every key is here with its default value.
# Your own file needs only the keys that it changes.

# The box loss: see docs/losses.md
iou_type: ciou  # [alpha_][focal_]BASE, such as eiou, focal_eiou or alpha_ciou
# alpha: 3  # power of the IoU and of each penalty; unset, it is 3 with the alpha_ prefix and otherwise 1
# iou_gamma: 0.5  # the loss is weighted by IoU to this power; unset, it is 0.5 with the focal_ prefix and otherwise 0
# obj_target: base  # what a matched cell's objectness learns: base, powered or iou
# inner_ratio: 1  # the leading IoU is that of both boxes scaled by this
# shape_scale: 0  # shape_iou only: how much more the target's short side weighs
# nwd_pixels: 12.8  # nwd only: the typical size of an object

# The recipe: see docs/recipe.md
# recipe: auto  # or v6.1, which --optimizer SGD, Adam or AdamW and the keys in hyp.scratch-low.yaml also choose
# pretrained_lr: 0.001  # Muon's rate for layers that come from --weights; unset, it follows the run and the data
# scratch_lr: 0.004  # Muon's rate for layers that start anew; unset, it follows the run's length
# match_focus: 2  # how much the loss prefers each object's best predictions; at 0 all count alike, as in v6.1

# The three parts of the loss, and the matching of labels to anchors
box: 0.05  # weight of the box loss
cls: 0.5  # weight of the class loss, at 80 classes
cls_pw: 1.0  # weight of positives in the class loss
obj: 1.0  # weight of the objectness loss, at 640 pixels
obj_pw: 1.0  # weight of positives in the objectness loss
fl_gamma: 0.0  # above 0, the objectness and class losses are focal, with this power
label_smoothing: 0.0  # class targets move half of this away from 0 and from 1
assigner: yolov5  # which predictions learn a label: yolov5 or simota
anchor_t: 4.0  # a label matches the anchors whose sides are within this factor of its own
# anchors: 3  # anchors for each level; where the model has another count, new ones are fitted

# Augmentation: the largest random change, in either direction
hsv_h: 0.015  # hue, as a share
hsv_s: 0.7  # saturation, as a share
hsv_v: 0.4  # brightness, as a share
degrees: 0.0  # rotation
translate: 0.1  # shift, as a share of the image size
scale: 0.5  # zoom, as a share
shear: 0.0  # in degrees
perspective: 0.0  # at most 0.001

# Augmentation: probabilities
flipud: 0.0  # upside down
fliplr: 0.5  # mirrored
mosaic: 1.0  # four images in one
mixup: 0.0  # two mosaics blended
copy_paste: 0.0  # an object with a polygon label is pasted in again, mirrored
