"""Tells curves apart: by the names that a user typed, their labels, and their code's version."""

from collections.abc import Collection, Iterable, Sequence

from repro.config.identity import CODE_KEYS, COMMAND
from repro.curves.curve import Curve
from repro.curves.keys import settings_key
from repro.errors import UserError
from repro.iterables import group
from repro.store.run_folder import CONFIG
from repro.text import listed

MAX_LISTED = 40
VERSION = "version"


def versions(curves: Sequence[Curve]) -> dict[Curve, int | str]:
    """Numbers each curve's code, oldest first. Empty if the names tell the code apart already.

    A command is known by the words that are its own, if those suffice.
    """
    code = {curve: settings_key(curve.runs[0].settings, CODE_KEYS) for curve in curves}
    if all(len({code[c] for c in same}) == 1 for same in group(curves, lambda c: c.name)):
        return {}
    kinds = group(sorted(curves, key=_began), code.__getitem__)
    words = [str(same[0].runs[0].settings.get(COMMAND, "")).split() for same in kinds]
    own = [" ".join(w for w in each if not all(w in other for other in words)) for each in words]
    marks: Sequence[int | str] = own if len(set(own)) == len(own) else range(1, len(own) + 1)
    return {curve: mark for same, mark in zip(kinds, marks, strict=True) for curve in same}


def _began(curve: Curve) -> float:
    return min(run.folder.changed_at(CONFIG) if run.folder else 0.0 for run in curve.runs)


def named(curves: Sequence[Curve], names: Collection[str]) -> set[Curve]:
    """Returns the curves, of any panel, that have one of these names or labels."""
    known = {curve.name for curve in curves}
    found = set()
    for name in names:
        # A name goes before a label, since two curves can swap theirs.
        same = [c for c in curves if name == (c.name if name in known else c.title)]
        if not same:
            raise _no_curve(f"--only {name!r} names no curve.", curves)
        found.update(same)
    return found


def give_labels(curves: Sequence[Curve], assignments: Iterable[str]) -> None:
    """Labels the curves of each `NAME=LABEL`."""
    labels: dict[str, str] = {}
    for text in assignments:
        name, label = _split(text, curves)
        if not (label and label.isprintable()):
            raise UserError(f"--label {text!r} needs printable text after the name and its =.")
        if labels.setdefault(name, label) != label:
            raise UserError(
                f"--label gives {name!r} two labels, {labels[name]!r} and {label!r}. Keep one."
            )
    names = dict.fromkeys(curve.name for curve in curves)
    for same in group(names, lambda name: labels.get(name, name)):
        if len(same) > 1:
            raise UserError(
                f"With --label, the curves {same[0]!r} and {same[1]!r} would both be called "
                f"{labels.get(same[0], same[0])!r}. Give each a label of its own."
            )
    for curve in curves:
        curve.user_label = labels.get(curve.name, "")


def _split(text: str, curves: Sequence[Curve]) -> tuple[str, str]:
    """Splits at the = that follows a curve's name. Both a name and a label can hold others."""
    names = {curve.name for curve in curves}
    cuts = [at for at, mark in enumerate(text) if mark == "=" and text[:at].strip() in names]
    cuts = [at for at in cuts if text[at - 1] == " "] or cuts
    if not cuts:
        raise _no_curve(f"--label {text!r} does not start with a curve's name and an =.", curves)
    if len(cuts) > 1:
        first, second = (text[:at].strip() for at in cuts[:2])
        raise UserError(
            f"--label {text!r} could label {first!r} or {second!r}. Put spaces around the = that "
            "ends the name, and around no other."
        )
    return text[: cuts[0]].strip(), " ".join(text[cuts[0] + 1 :].split())


def _no_curve(problem: str, curves: Sequence[Curve]) -> UserError:
    names = [repr(name) for name in dict.fromkeys(curve.name for curve in curves)]
    return UserError(f"{problem} The curves are: {listed(names, MAX_LISTED)}.")
