"""Ending an exported ONNX graph with detect.py's NMS."""

import numpy as np
import onnx

from utils.exporting.writers import OUTPUT
from utils.inference.nms import NmsSettings

# NonMaxSuppression limits each class. To limit each image instead, we give it one class, and keep the real classes
# apart by moving each along x by more than all boxes span. Every operator reads the same in sets 11 to 20.
_NMS = f"""
nms (float[batch, boxes, values] decoded) => (float[detections, 7] {OUTPUT}) {{
    all = Cast <to = 1> (decoded)
    centre = Slice (all, i0, i2, i2)
    size = Slice (all, i2, i4, i2)
    objectness = Slice (all, i4, i5, i2)
    probabilities = Slice (all, i5, end, i2)
    scores = Mul (probabilities, objectness)
    best = ArgMax <axis = 2> (scores)
    confidence = GatherElements <axis = 2> (scores, best)
    class = Cast <to = 1> (best)

    reach = Mul (size, half)
    low = Sub (centre, reach)
    high = Add (centre, reach)
    least = ReduceMin <keepdims = 0> (low)
    most = ReduceMax <keepdims = 0> (high)
    span = Sub (most, least)
    step = Mul (span, direction)
    shift = Mul (class, step)
    moved = Add (centre, shift)
    rivals = Concat <axis = 2> (moved, size)
    ranking = Transpose <perm = [0, 2, 1]> (confidence)
    kept = NonMaxSuppression <center_point_box = 1> (rivals, ranking, max_det, iou, conf)

    image_and_box = Gather <axis = 1> (kept, outer_columns)
    rows = Concat <axis = 2> (low, high, confidence, class)
    found = GatherND (rows, image_and_box)
    image_index = Gather <axis = 1> (kept, i0)
    image = Cast <to = 1> (image_index)
    {OUTPUT} = Concat <axis = 1> (image, found)
}}
"""
_PREFIX = "nms/"


def with_nms(network: bytes, settings: NmsSettings) -> bytes:
    """The ONNX file `network`, with an output of (n, 7) float32 rows of image, xyxy, confidence and class."""
    integers = {f"i{number}": [number] for number in (0, 2, 4, 5)}
    integers |= {"end": [2**31 - 1], "outer_columns": [0, 2], "max_det": [settings.max_det]}
    floats = {
        "half": [0.5],
        "direction": [0 if settings.agnostic else 1, 0],
        "iou": [settings.iou],
        "conf": [settings.conf],
    }
    nms = onnx.parser.parse_graph(_NMS)
    for constants, dtype in ((integers, np.int64), (floats, np.float32)):
        nms.initializer.extend(
            onnx.numpy_helper.from_array(np.array(values, dtype), name) for name, values in constants.items()
        )
    nms = onnx.compose.add_prefix_graph(nms, _PREFIX)

    model = onnx.load_from_string(network)
    model.graph.CopyFrom(onnx.compose.merge_graphs(model.graph, nms, io_map=[(OUTPUT, f"{_PREFIX}decoded")]))
    renamed = {OUTPUT: "decoded", _PREFIX + OUTPUT: OUTPUT}
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    model.graph.output[0].name = OUTPUT
    model.metadata_props.add(key="nms_conf", value=repr(settings.conf))
    return model.SerializeToString()
