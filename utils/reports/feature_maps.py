"""A layer's output as a sheet of small pictures."""

import cv2
import numpy as np

from utils.boxes import fitted_size

CHANNELS, COLUMNS, TILE_SIDE, GAP = 32, 8, 200, 4


def draw_feature_maps(features: np.ndarray) -> np.ndarray:
    """The first of (channels, h, w) `features` as an RGB image, each stretched over its own range."""
    height, width = fitted_size(features.shape[1:], (TILE_SIDE, TILE_SIDE))
    shown = features[:CHANNELS]
    rows = -(-len(shown) // COLUMNS)
    sheet = np.full((rows * (height + GAP) + GAP, COLUMNS * (width + GAP) + GAP, 3), 255, np.uint8)
    for index, channel in enumerate(shown):
        levels = ((channel - channel.min()) / (np.ptp(channel) or 1) * 255).astype(np.uint8)
        tile = cv2.resize(levels, (width, height), interpolation=cv2.INTER_AREA)
        top, left = GAP + index // COLUMNS * (height + GAP), GAP + index % COLUMNS * (width + GAP)
        sheet[top : top + height, left : left + width] = cv2.applyColorMap(tile, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    return sheet
