"""Which of a model's outputs each class of a data set stands for. A doubt is a refusal, never a guess."""

from collections.abc import Sequence

from spikeproof.errors import InputError


def numbers(count: int) -> list[str]:
    """The class names of labels that are only numbers."""
    return [str(number) for number in range(count)]


def places_among_names(ours: Sequence[str], theirs: Sequence[str], name: str) -> list[int]:
    """The place of each of the data's classes among a model's, by name or else by number."""
    if list(ours) == list(theirs):
        return list(range(len(ours)))
    if set(ours) <= set(theirs):
        if twice := [label for label in ours if theirs.count(label) > 1 or ours.count(label) > 1]:
            raise InputError(
                f"{name} cannot be matched to the model by class name, because {twice[0]!r} names two classes. "
                "Give each class a name of its own, or give the labels as numbers."
            )
        return [theirs.index(label) for label in ours]
    is_named = [not all(map(str.isdecimal, names)) for names in (ours, theirs)]
    if list(ours) == numbers(len(ours)) or list(theirs) == numbers(len(theirs)) or is_named == [False, True]:
        return places_among_outputs(ours, len(theirs), name)
    stranger = next(label for label in ours if label not in theirs)
    raise InputError(
        f"{name} has the class {stranger!r}, which is not among the model's {len(theirs)} "
        f"({', '.join(theirs[:12])}). Use data with the classes that it was trained on."
    )


def places_among_outputs(classes: Sequence[str], outputs: int, name: str) -> list[int]:
    """The output that stands for each class.

    Named classes are numbered in the order of their names, which is right only if none is missing. Names that are
    numbers can stand for themselves, unless the model may have numbered them in text order, with 10 before 2.
    """
    count = len(classes)
    if count == outputs or (count < outputs and list(classes) == numbers(count)):
        return list(range(count))
    found = f"{name} has {count} classes ({', '.join(classes[:12])}), and the model has {outputs} outputs."
    if count > outputs:
        raise InputError(f"{found} Use data with the classes that it was trained on.")
    if all(label.isdecimal() and len(label) < 9 for label in classes):
        places, width = [int(label) for label in classes], len(str(outputs - 1))
        has_one_order = all(len(label) >= width for label in classes) and (width == 1 or classes[0][0] == "0")
        # Without a 0, the names may as well count from 1.
        if has_one_order and min(places) == 0 and max(places) < outputs and len(set(places)) == count:
            return places
    raise InputError(
        f"{found} So it cannot be told which output stands for which class. Name all of the model's classes in "
        "the order of its outputs, as in --set dataset.classes=ant,bee,cat."
    )
