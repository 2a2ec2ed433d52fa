"""Telling a class by its name, where importing it would be slow or tie us to a library's version."""


def class_names(thing: object) -> set[str]:
    """Of its class and of all that class's bases."""
    return {kind.__name__ for kind in type(thing).__mro__}
