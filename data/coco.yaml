# COCO 2017, read from its own JSON files. COCO Consortium; the annotations are CC BY 4.0.
# From cocodataset.org, unpack train2017.zip and val2017.zip into coco/images, and annotations_trainval2017.zip into coco.
path: ../datasets/coco  # or coco in the datasets folder
train: {images: images/train2017, annotations: annotations/instances_train2017.json}
val: {images: images/val2017, annotations: annotations/instances_val2017.json}

# Naming the classes spares val.py from reading the training annotations.
names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
  surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
  mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
  teddy bear, hair drier, toothbrush
]
