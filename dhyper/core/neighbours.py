"""Which voxels lie within a radius of which: in a straight line in a volume, and along the mesh on a surface."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

Ball = Callable[[int, float], tuple[np.ndarray, np.ndarray]]  # a voxel and a radius to voxels and distances


class Mesh(NamedTuple):
    points: np.ndarray  # (vertex, 3), in mm
    faces: np.ndarray  # (triangle, 3)


class Structure(NamedTuple):
    """Voxels that a searchlight may join: a volume, or one hemisphere."""

    points: np.ndarray
    ball: Ball


def in_volume(cells: np.ndarray, shape: list[int], affine: list[list[float]]) -> Structure:
    points = np.column_stack([*np.unravel_index(cells, shape), np.ones(cells.size)]) @ np.array(affine)[:3].T
    return Structure(points, partial(_straight_ball, KDTree(points)))


def _straight_ball(tree: KDTree, voxel: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
    near = np.sort(tree.query_ball_point(tree.data[voxel], radius))
    return near, np.linalg.norm(tree.data[near] - tree.data[voxel], axis=1)


def on_mesh(vertices: np.ndarray, mesh: Mesh) -> Structure:
    """Paths may lead over any of the mesh, also where there are no data."""
    tree, steps = KDTree(mesh.points), _steps(mesh)
    position = np.full(len(mesh.points), -1)
    position[vertices] = np.arange(vertices.size)

    def ball(voxel: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
        near = _straight_ball(tree, vertices[voxel], radius)[0]  # no short path leaves these
        start = np.searchsorted(near, vertices[voxel])
        distances = dijkstra(steps[near][:, near], indices=start, limit=radius)
        inside = np.isfinite(distances) & (position[near] >= 0)
        return position[near[inside]], distances[inside]

    return Structure(mesh.points[vertices], ball)


def _steps(mesh: Mesh) -> csr_array:
    """The lengths of the edges, and of the straight ways across two triangles that share one.

    Along edges alone, a path zigzags: it is up to 15% too long between equilateral triangles, and 41% on a grid.
    """
    n, points = len(mesh.points), mesh.points
    corners = np.concatenate([np.roll(mesh.faces, shift, axis=1) for shift in range(3)])
    corners[:, :2].sort(axis=1)
    corners = corners[np.lexsort(corners.T[::-1])]
    first, second, apex = corners.T
    edge, side = points[second] - points[first], points[apex] - points[first]
    length = np.maximum(np.linalg.norm(edge, axis=1), 1e-9)
    along, height = (edge * side).sum(axis=1) / length, np.linalg.norm(np.cross(edge, side), axis=1) / length

    # Unfold each pair into a plane, and keep it if the line between the apexes crosses the shared edge.
    a = np.flatnonzero((corners[1:, :2] == corners[:-1, :2]).all(axis=1) & (apex[1:] != apex[:-1]))
    b = a + 1
    span = height[a] + height[b]
    crossing = along[a] * height[b] + along[b] * height[a]
    straight = (crossing > 0) & (crossing < length[a] * span)
    across = np.hypot(along[a] - along[b], span)[straight]

    ends = np.hstack([[first, second], [apex[a[straight]], apex[b[straight]]]])
    ends, lengths = np.hstack([ends, ends[::-1]]), np.tile(np.concatenate([length, across]), 2)
    order = np.argsort(lengths, kind="stable")
    shortest = order[np.unique((ends[0] * n + ends[1])[order], return_index=True)[1]]
    return csr_array((lengths[shortest], tuple(ends[:, shortest].astype(np.int32))), shape=(n, n))
