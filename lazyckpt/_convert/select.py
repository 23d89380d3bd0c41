"""Choosing the part of one checkpoint that goes into its conversion."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lazyckpt._base.warnings import warn
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.patterns import Pattern
from lazyckpt._convert import drop as dropping
from lazyckpt._convert import prune
from lazyckpt._formats.registry import OutputFormat
from lazyckpt._save.plan import Options, TreeOf

#: A function as for `Checkpoint.rename`, or regular expressions with their replacements.
Rename = Callable[[str], str | None] | Mapping[Any, str] | Iterable[tuple[Pattern, str]]


class Choice(NamedTuple):
    """The options of `convert` that choose tensors and their names. The default takes all."""

    under: str = ""
    drop: tuple[str, ...] = ()
    select: tuple[Pattern, ...] = ()
    exclude: tuple[Pattern, ...] = ()
    rename: Rename = ()


def as_tuple(patterns: Any) -> tuple[Any, ...]:
    return (patterns,) if isinstance(patterns, str | re.Pattern) else tuple(patterns)


def choose(
    root: Checkpoint, choice: Choice, output_format: OutputFormat, options: Options
) -> tuple[Checkpoint | TreeOf, dict[str, str]]:
    """Return the contents to save, and the names that are left out."""
    under, drop, select, exclude, rename = choice
    provenance = table_of(root).provenance
    scope = dropping.without(root.under(under), drop)
    if select or exclude or rename or options.shard_size or not _keeps_tree(root, output_format):
        if options.keep_objects:
            raise ValueError("objects are kept only in one torch file, with no select, exclude or rename; use drop")
        if (select or exclude) and _keeps_tree(root, output_format) and dropping.is_nested(scope.tree):
            warn(dropping.FLATTENED)
        flat = _renamed(scope.select(*select, exclude=exclude), rename)
        if not flat:
            raise ValueError(f"{provenance.name}: there is no tensor to write")
        return flat, prune.left_out_of_flat(scope.tree)
    if output_format.format == "torch-zip" and not options.keep_objects:
        tree, left_out = prune.prune(scope.tree, provenance.limits)
        return TreeOf(tree, scope), left_out
    return TreeOf(scope.tree, scope), {}


def _keeps_tree(root: Checkpoint, output_format: OutputFormat) -> bool:
    """Whether the structure is kept: always in a torch file, and in another nested format only from that format."""
    return output_format.format == "torch-zip" or (output_format.format == root.format and output_format.writer.nested)


def _renamed(checkpoint: Checkpoint, rename: Rename) -> Checkpoint:
    if callable(rename):
        return checkpoint.rename(rename)
    if isinstance(rename, str):
        raise TypeError("rename is a function, or a dict of regular expressions and their replacements, not text")
    pairs = rename.items() if isinstance(rename, Mapping) else rename
    rules = [(re.compile(pattern), replacement) for pattern, replacement in pairs]
    unused = dict.fromkeys(pattern for pattern, _ in rules)

    def new_name(name: str) -> str:
        for pattern, replacement in rules:
            name, count = pattern.subn(replacement, name)
            if count:
                unused.pop(pattern, None)
        return name

    renamed = checkpoint.rename(new_name)
    for pattern in unused:
        warn(f"--rename {pattern.pattern} matches no name")
    return renamed
