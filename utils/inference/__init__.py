"""From images to boxes: runtimes, suppression, media sources and the predictor."""
