"""The shape lists that ship with the package."""

from importlib import resources

from tuner.shapes.document import Document, decode

BUILT_IN_LISTS = ("classic", "deep-k", "int8", "llm", "ragged")


def built_in_list(name: str) -> Document:
    return decode(name, (resources.files("tuner.shapes") / "lists" / f"{name}.csv").read_bytes())
