"""Scores for aligned data. Each refuses rows that the model was fitted on."""

from dhyper.metrics.public import decode_between_subjects, isc, segment_matching

__all__ = ["decode_between_subjects", "isc", "segment_matching"]
