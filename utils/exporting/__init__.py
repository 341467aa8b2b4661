"""Writing a model as ONNX, TorchScript or OpenVINO, and checking what was written."""
