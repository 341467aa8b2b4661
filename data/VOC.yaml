# Pascal VOC (Everingham et al.), read from its own XML files: trained on 2007 and 2012, scored on the 2007 test set.
# Unpack the trainval archives of both years and the test archive of 2007 in the datasets folder.
path: ../datasets/VOCdevkit  # or VOCdevkit in the datasets folder
train:
  - images: VOC2007/JPEGImages
    annotations: VOC2007/Annotations
    list: VOC2007/ImageSets/Main/trainval.txt
  - images: VOC2012/JPEGImages
    annotations: VOC2012/Annotations
    list: VOC2012/ImageSets/Main/trainval.txt
val:
  - images: VOC2007/JPEGImages
    annotations: VOC2007/Annotations
    list: VOC2007/ImageSets/Main/test.txt

names: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike, person,
  pottedplant, sheep, sofa, train, tvmonitor
]
