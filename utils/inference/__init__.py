"""From images to boxes: runtimes, NMS and the predictor."""
