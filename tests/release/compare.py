"""What it means for one description to only add to another."""


def breaks(released, today, *where):
    """A line for each thing that a user of `released` would miss in `today`.

    A dict may gain keys, and a list is a set that may grow. Anything else must stay as it is.
    The mark `"required": true` goes the other way: it may be dropped, but not gained, and nothing
    that has it may be added.
    """
    place = " > ".join(where)
    if isinstance(released, dict) and isinstance(today, dict):
        if _is_required(today) and not _is_required(released):
            yield f"{place}: is now required"
        for name, value in released.items():
            if name in today:
                yield from breaks(value, today[name], *where, name)
            elif (name, value) != ("required", True):
                yield f"{place}: {name!r} is gone"
        for name, value in today.items():
            if name not in released and _is_required(value):
                yield f"{place}: {name!r} is new and required"
    elif isinstance(released, list) and isinstance(today, list):
        yield from (f"{place}: {item!r} is gone" for item in released if item not in today)
    elif released != today or isinstance(released, bool) != isinstance(today, bool):
        yield f"{place}: was {released!r}, is {today!r}"


def _is_required(described):
    return isinstance(described, dict) and described.get("required") is True
