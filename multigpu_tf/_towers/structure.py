"""Nested outputs as flat ``{"a/b": leaf}`` dicts, and back."""

from __future__ import annotations

from typing import Any, Callable, Mapping


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """``tree`` with each leaf replaced by ``function(path, leaf)``."""
    prefix = path + "/" if path else ""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value, f"{prefix}{key}") for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, value, f"{prefix}{i}") for i, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(path, tree)


def leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> None:
        if path in found:
            raise ValueError(f"two outputs have the name {path!r}")
        found[path] = leaf

    map_leaves(note, tree)
    return found


def fill(tree: Any, values: Mapping[str, Any]) -> Any:
    return map_leaves(lambda path, _: values[path], tree)
