# Coloured shapes in images of 128x128 pixels, drawn into the datasets folder on first use. It needs no network.
path: shapes
generate: shapes
train: images/train
val: images/val
test: images/test

names: [ellipse, rectangle, triangle]
