"""Rewrite the tables at the end of docs/operators.md from the kernel registry."""

from collections.abc import Collection, Iterable
from pathlib import Path

from circlet.kernels import REGISTRY
from circlet.kernels.registry import ALL_TYPES, INTEGER_TYPES, NUMERIC_TYPES, UNTYPED
from circlet.schema import list_operator_names

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest of this page is written by docs/make_operators.py. -->\n"

GROUPS = {
    "any": ALL_TYPES,
    "numbers": NUMERIC_TYPES,
    "integers": INTEGER_TYPES,
    "floats": NUMERIC_TYPES - INTEGER_TYPES,
}


def described(types: Collection[str]) -> str:
    """Type names, with the largest groups that they fill in place of their members."""
    rest, groups = set(ALL_TYPES if set(types) == UNTYPED else types), []
    for group, members in GROUPS.items():
        if members <= rest:
            groups.append(f"*{group}*")
            rest -= members
    return ", ".join([*groups, *sorted(rest, key=lambda name: (name.rstrip("0123456789"), len(name), name))])


def table(title: str, names: Iterable[str]) -> str:
    lines = [f"## {title}", "", "| Operator | Types of | Native | Host |", "|---|---|---|---|"]
    for name in sorted(names):
        entry = REGISTRY[name]
        keyed_on = "output" if entry.keyed_on is None else f"input {entry.keyed_on}"
        keyed_on = "" if entry.kernels.keys() == UNTYPED else keyed_on
        native, host = (
            [t for t, kernel in entry.kernels.items() if kernel.host == on] for on in (False, True)
        )
        lines.append(
            f"| {name.removeprefix('CUSTOM:')} | {keyed_on} | {described(native)} | {described(host)} |"
        )
    return "\n".join(lines) + "\n"


def current_page() -> str:
    builtin = REGISTRY.keys() & set(list_operator_names("tflite"))
    custom = {name for name in REGISTRY if name.startswith("CUSTOM:")}
    circle = REGISTRY.keys() - builtin - custom
    sections = {"builtin operators": builtin, "operators of circle alone": circle, "custom operators": custom}
    tables = [table(f"The {len(names)} {title}", names) for title, names in sections.items()]
    return "\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *tables])


if __name__ == "__main__":
    PAGE.write_text(current_page())
