"""Class labels, and their alignment with a model's class indices."""

from pathlib import Path

from circlet.errors import InputError
from circlet.io.readers.errors import file_error_context
from circlet.io.readers.label_file import parse_labels

type Labels = tuple[str, ...]  # by class index; "" for an unnamed class

_BACKGROUND_NAMES = ("", "???", "background", "bg", "n/a", "none", "unlabeled", "unlabelled")
_IGNORED_PIXEL_NAMES = ("void", "ignore", "unlabeled", "unlabelled")


def read_labels(path: Path) -> Labels:
    with file_error_context(path):
        data = path.read_bytes()
    return parse_labels(data, str(path))


def align_labels(labels: Labels, class_count: int, suggest_background: bool = True) -> Labels:
    """Return `class_count` labels, dropping blank ones if that gives the right count.

    Any other count is an error, because it could shift every name. Empty `labels` are returned unchanged.
    """
    if not labels or len(labels) == class_count:
        return labels
    if len(non_blank := tuple(filter(None, labels))) == class_count:
        return non_blank
    lacks_background = suggest_background and len(non_blank) == class_count - 1
    hint = '; if class 0 is the background, add a first line "background"' if lacks_background else ""
    raise InputError(f"got {len(non_blank):,} labels, but the model has {class_count:,} classes{hint}")


def align_detector_labels(labels: Labels, class_count: int | None) -> Labels:
    """Align `labels` with a detector, whose class indices exclude the background."""
    if class_count and len(labels) == class_count + 1 and _is_background(labels[0]):
        return labels[1:]
    if class_count:
        labels = align_labels(labels, class_count, suggest_background=False)
    if labels and (labels[0] == "???" if class_count else _is_background(labels[0])):
        raise InputError(
            f"the first label, {labels[0]!r}, may be class 0 or a placeholder that shifts every name; "
            "start --labels with the name of the model's class 0"
        )
    return labels


def align_mask_labels(labels: Labels, class_count: int | None) -> Labels:
    """Align `labels` with a segmentation model, whose class 0 is usually the background."""
    if class_count is None:
        return align_detector_labels(labels, None) if labels[:1] == ("???",) else labels
    if class_count == 1:  # a single channel holds the foreground score
        return ("background", *labels) if len(labels) == 1 else align_labels(labels, 2)
    if len(labels) == class_count + 1:
        if labels[0] == "???":
            return labels[1:]
        if labels[-1].casefold() in _IGNORED_PIXEL_NAMES:
            return labels[:-1]
    if len(labels) > class_count and all(labels[:class_count]) and not labels[class_count]:
        return labels[:class_count]  # a blank line separates the names from a comment, as for PASCAL VOC
    return align_labels(labels, class_count)


def _is_background(label: str) -> bool:
    return label.strip("_<>").casefold() in _BACKGROUND_NAMES
