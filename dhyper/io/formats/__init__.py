"""Choosing the reader for a run, a mask or an atlas."""

from typing import Any

import nibabel as nib

from dhyper.errors import InputError
from dhyper.io.formats import cifti, gifti, nifti
from dhyper.io.formats.base import Map, Scan, existing_file, is_path, reading


def open_scan(source: Any, what: str) -> Scan:
    """Read a run's header."""
    for each in source if gifti.is_pair(source) else [source]:
        if each is not None and not is_path(each):
            raise InputError(
                f"{what} must be the path of a file, not {type(each).__name__}. "
                "Save it first, or give arrays to from_arrays."
            )
    source = check_map(source, "run")
    if gifti.is_pair(source):
        return gifti.open_scan(source)
    image = _load(source)
    return (cifti if cifti.is_image(image) else nifti).open_scan(image, source)


def is_map(value: Any) -> bool:
    """Whether this is a file or an image, and not plain values."""
    return is_path(value) or any(
        test(value) for test in (gifti.is_pair, gifti.is_one, nifti.is_image, cifti.is_image)
    )


def check_map(source: Any, what: str) -> Any:
    """A mask or an atlas, in the form that `open_map` takes on any worker."""
    if gifti.is_pair(source):
        return tuple(existing_file(side) if is_path(side) else side for side in source)
    if gifti.is_one(source):
        raise InputError(
            f"A GIFTI {what} is a pair, (left, right). Give None for a hemisphere that you lack."
        )
    if is_path(source):
        return existing_file(source)
    if not nifti.is_image(source) and not cifti.is_image(source):
        raise InputError(f"The {what} must be a path or a nibabel image, not {type(source).__name__}.")
    return source


def open_map(source: Any, what: str, choice: Any = None) -> Map:
    """`choice` names or numbers one of a surface file's maps."""
    if gifti.is_pair(source):
        return gifti.open_map(source, what, choice)
    image = _load(source) if is_path(source) else source
    if cifti.is_image(image):
        return cifti.open_map(image, what, choice)
    return nifti.NiftiMap(image, what, from_file=is_path(source))


def is_surface(source: Any) -> bool:
    """Whether a mask or an atlas is CIFTI or GIFTI."""
    return gifti.is_pair(source) or cifti.is_image(_load(source) if is_path(source) else source)


def _load(path: str) -> Any:
    with reading(path, "an image"):
        image = nib.load(path)
    if not nifti.is_image(image) and not cifti.is_image(image):
        raise InputError(
            f"{path} is a {type(image).__name__}, and NIfTI, CIFTI or GIFTI is needed. Convert it."
        )
    return image
