# The first 128 images of COCO train2017, for trying things out: it trains and validates on the same images.
# COCO Consortium, cocodataset.org. The annotations are CC BY 4.0; each image keeps its Flickr licence.
path: ../datasets/coco128  # or coco128 in the datasets folder, where it is downloaded to on first use
train: images/train2017
val: images/train2017
download: https://github.com/ultralytics/assets/releases/download/v0.0.0/coco128.zip

names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
  surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
  mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
  teddy bear, hair drier, toothbrush
]
