"""Looking at a large image in several views, its tiles and the whole, and merging what they find.

Two views can only be compared where both see. So boxes are clipped to that common part first, and there a piece of an
object equals the other piece, and equals the whole object.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from utils.box_pairs import Box, BoxPair
from utils.boxes import tile_windows
from utils.inference.nms import VOTER_CONF

SAME_OBJECT_IOU = 0.5
PARTNER_SHARE = 0.25  # of a box's confidence, which a box of another view needs to complete it
EDGE_SHARE = 0.0125  # of a tile's side, 8 of 640 pixels: a box that ends so near the edge may go on beyond it
_ROWS_AT_ONCE = 256  # bounds the matrix of overlaps


def view_windows(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """(views, 4) xyxy: the tiles, and last the whole image. An image that fits one tile has one view."""
    tiles = tile_windows(size, tile)
    return np.vstack([tiles, [0, 0, size[1], size[0]]]) if len(tiles) > 1 else tiles


def view_conf(conf: float) -> float:
    """The threshold within a view. Weak boxes complete strong ones, so that no box changes with the threshold."""
    return min(conf, max(PARTNER_SHARE * conf, VOTER_CONF))


def merge_views(found: Sequence[np.ndarray], windows: np.ndarray, iou: float, agnostic: bool) -> np.ndarray:
    """From each view's (n, 6) detections in its own pixels to the image's: one for each object, best first."""
    if len(windows) == 1:
        return found[0]
    rows, view = np.concatenate(found), np.repeat(np.arange(len(found)), [len(own) for own in found])
    rows[:, :4] += np.tile(windows[view, :2], 2)
    tile_side, sides = windows[0].max(), rows[:, 2:4] - rows[:, :2]
    edge, is_tile = EDGE_SHARE * tile_side, view < len(windows) - 1
    cut = (windows != windows[-1])[view] & (abs(rows[:, :4] - windows[view]) < edge)  # (n, 4), for each side

    # A sliver begins well inside the next tile, which sees it whole or sees more of it.
    depths = abs(rows[:, [2, 3, 0, 1]] - windows[view])  # from each of the view's edges to the box's far side
    is_sliver = (cut & (depths < np.tile(_overlap(windows[:-1]), 2) - 2 * edge)).any(1)
    # In the shrunk image, the model mistakes small things for others.
    useful = np.where(is_tile, ~is_sliver, sides.max(1) > tile_side)
    rows, view, cut, is_tile = rows[useful], view[useful], cut[useful], is_tile[useful]

    partners = _partners(rows, view, windows, min(iou, SAME_OBJECT_IOU), agnostic)
    kept = np.ones(len(rows), bool)
    for best in sorted(partners, key=lambda row: -rows[row, 4]):
        if kept[best]:
            members = _absorb(best, partners, kept, rows[:, 4], view, cut)
            rows[best, :4] = _joint_box(rows[members, :4], cut[members], is_tile[members])
    rows = rows[kept]
    return rows[np.argsort(-rows[:, 4], kind="stable")]


def _overlap(tiles: np.ndarray) -> np.ndarray:
    """(2,) pixels that neighbours share, in x and in y."""
    starts = (np.unique(tiles[:, axis]) for axis in (0, 1))
    return tiles[0, 2:] - [own[1] if len(own) > 1 else 0 for own in starts]


def _partners(
    rows: np.ndarray, view: np.ndarray, windows: np.ndarray, iou: float, agnostic: bool
) -> dict[int, list[int]]:
    """For each row that has any, the rows of other views that show the same object. `view` is sorted."""
    of_view = np.split(np.arange(len(rows)), view.searchsorted(np.arange(1, len(windows))))
    partners = defaultdict(list)
    for views, common in _common_parts(windows):
        ours, theirs = (of_view[one][_meets(rows[of_view[one]], common)] for one in views)
        for start in range(0, len(ours) if len(theirs) else 0, _ROWS_AT_ONCE):
            part = ours[start : start + _ROWS_AT_ONCE]
            same = BoxPair(_clipped(rows[part, None], common), _clipped(rows[theirs], common)).iou.numpy() > iou
            first, second = (same & ((rows[part, 5:] == rows[theirs, 5]) | agnostic)).nonzero()
            for one, other in zip(part[first].tolist(), theirs[second].tolist(), strict=True):
                partners[one].append(other)
                partners[other].append(one)
    return dict(sorted(partners.items()))


def _common_parts(windows: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each pair of views that overlap, and the xyxy part that both see."""
    for first, window in enumerate(windows):
        for second in (first + 1 + np.flatnonzero(_meets(windows[first + 1 :], window))).tolist():
            both = windows[[first, second]]
            yield (first, second), np.concatenate([both[:, :2].max(0), both[:, 2:].min(0)])


def _meets(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return np.all((boxes[:, :2] < window[2:]) & (boxes[:, 2:4] > window[:2]), axis=1)


def _clipped(rows: np.ndarray, window: np.ndarray) -> Box:
    inside = (rows[..., :4] - window[[0, 1, 0, 1]]).clip(0, (window[2:] - window[:2])[[0, 1, 0, 1]])
    return Box.from_xyxy(torch.from_numpy(inside).float())


def _absorb(
    best: int,
    partners: dict[int, list[int]],
    kept: np.ndarray,
    confidence: np.ndarray,
    view: np.ndarray,
    cut: np.ndarray,
) -> list[int]:
    """Take the other rows of `best`'s object out of `kept`. Returns those that may shape its box, one for a view.

    An object can span many tiles, so the search goes on from each piece.
    """
    members, views = [best], {view[best]}
    for member in members:
        if member != best and not cut[best].any():
            break
        for row in sorted(partners[member], key=lambda row: -confidence[row]):
            if kept[row] and (-confidence[row], row) > (-confidence[best], best):
                kept[row] = False
                if view[row] not in views and confidence[row] > PARTNER_SHARE * confidence[best]:
                    members.append(row)
                    views.add(view[row])
    return members


def _joint_box(boxes: np.ndarray, cut: np.ndarray, is_tile: np.ndarray) -> np.ndarray:
    """Tiles see more detail, so the order is: a tile's whole box, pieces that fit together, the whole image's box."""
    if (is_whole := is_tile & ~cut.any(1)).any():
        return boxes[is_whole][0]
    if is_tile.any():
        pieces, sides = boxes[is_tile], np.arange(4)
        outermost = (pieces * (-1, -1, 1, 1)).argmax(0)
        if is_tile.all() or not cut[is_tile][outermost, sides].any():
            return pieces[outermost, sides]
    return boxes[~is_tile][0]
