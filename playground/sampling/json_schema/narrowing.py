"""Build the schema that llguidance compiles, from the branches of the user's schema."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from playground.sampling.json_schema.branches import Branch, BranchExpander, Node, search_name
from playground.sampling.json_schema.keywords import (
    FORMAT_PATTERNS,
    Schema,
    create_schema_error,
    find_compile_error,
    narrow_pattern,
    narrow_simple_keywords,
)

MAX_OPTIONAL_PROPERTIES = 1000  # Consecutive ones. This bounds the time to compute a token's mask.
# Forces single-line JSON. With flexible whitespace, a small model often generates only whitespace.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_INLINE_CHARACTERS = 200
_MAX_SET_SIZE = 8  # The maximum number of items or keys whose subsets are all listed.


class NarrowedSchema:
    """`schema` accepts a subset of the values that `root` accepts.

    An object that declares properties is closed, since a small model keeps generating extra keys.
    """

    def __init__(self, root: Schema) -> None:
        self._options: dict[str, Any] = dict(_LAYOUT)
        self._definitions: dict[str, Node] = {}
        self._results: dict[object, Node] = {}  # By the identities of the branches' schemas.
        self._paths: list[tuple[str, Node]] = []  # Each result with its JSONPath, innermost first.
        try:
            self._expander = BranchExpander(root)
            result = self._narrow_nodes([root], "$")
        except RecursionError:
            raise create_schema_error("$", "it is nested too deeply, or $ref has a cycle") from None
        self.schema = {"allOf": [result], "$defs": self._definitions, "x-guidance": self._options}

    def list_compile_errors(self) -> Iterator[tuple[str, str]]:
        """Yield the path and llguidance's error for each subschema that fails by itself."""
        for path, node in self._paths:
            names = re.findall(r'"#/\$defs/(\d+)"', json.dumps(node))
            schema = {"allOf": [node], "$defs": dict.fromkeys(names, True)}
            if node and (error := find_compile_error(schema)):
                yield path, error

    def _narrow_nodes(self, nodes: Sequence[Node], path: str) -> Node:
        """Narrow the intersection of `nodes`. A long or recursive result is a `$ref`."""
        branches = [branch for branch in self._expander.expand_nodes(nodes, path) if branch.types]
        key = tuple(
            (*map(id, branch.parts), frozenset((id(members), i) for members, i in branch.choices))
            for branch in branches
        )
        if key not in self._results:
            name = str(len(self._results))
            self._results[key] = {"$ref": f"#/$defs/{name}"}
            members = [self._narrow_branch(branch, path) for branch in branches]
            result = self._definitions[name] = {"anyOf": members} if members else False
            self._paths.append((path, result))
            text = json.dumps(result)
            self._expander.count_steps(len(text) // 20, path)
            if len(text) <= _MAX_INLINE_CHARACTERS:
                self._results[key] = result
        return self._results[key]

    def _narrow_branch(self, branch: Branch, path: str) -> Schema:
        branch = self._expander.exclude_other_members(branch, path)
        parts = [s for part in branch.parts for s in narrow_simple_keywords(part, path) if s]
        if "object" in branch.types:
            parts.append(self._narrow_object(branch, path))
        if "array" in branch.types:
            parts.append(self._narrow_array(branch, path))
        parts = [part for part in parts if part] or [{}]
        self._expander.count_steps(len(parts) + len(branch.values or ()), path)
        return parts[0] if len(parts) == 1 else {"allOf": parts}

    def _narrow_object(self, branch: Branch, path: str) -> Schema:
        names, patterns, additional = self._list_keys(branch, path)
        for is_required, run in itertools.groupby(names, branch.required.__contains__):
            if not is_required and len(list(run)) > MAX_OPTIONAL_PROPERTIES:
                reason = f"over {MAX_OPTIONAL_PROPERTIES:,} optional properties are consecutive"
                raise create_schema_error(path, reason)
        named: dict[str, list[Node]] = {
            name: self._expander.list_property_nodes(branch, name, path) if is_allowed else [False]
            for name, is_allowed in names.items()
        }
        properties = {name: self._narrow_nodes(named[name], f"{path}.{name}") for name in named}
        pattern_properties = {}
        for pattern, nodes in patterns.items():
            result = self._narrow_nodes(nodes, f"{path}.*")
            matching = {name: named[name] for name in named if search_name(pattern, name, path)}
            if matching and self._conflicts_with_names(pattern, nodes, result, matching, path):
                additional = [False]
            else:
                pattern_properties[pattern] = result
        others = self._narrow_nodes(additional, f"{path}.*") if additional else True
        if not others:
            pattern_properties = {narrow_pattern(k): v for k, v in pattern_properties.items() if v}
        min_count = max(branch.get_all("minProperties"), default=0)
        if (others or pattern_properties) and min_count > len(branch.required) + 1:
            raise create_schema_error(path, "minProperties cannot be enforced, as keys may repeat")
        if others and (properties or pattern_properties):
            # With `\u` escapes, an additional key could spell a declared one.
            self._options["json_allowed_escapes"] = 'nrbtf"\\'
        keywords = {
            "properties": properties,
            "patternProperties": pattern_properties,
            "required": list(branch.required),
            "anyOf": [] if others or pattern_properties else _list_key_subsets(branch, properties),
        }
        schema: Schema = {key: value for key, value in keywords.items() if value}
        return schema if others is True else schema | {"additionalProperties": others}

    def _conflicts_with_names(
        self, pattern: str, nodes: list[Node], result: Node, named: dict[str, list[Node]], path: str
    ) -> bool:
        """Return whether `pattern` must be omitted, given the `named` properties that match it.

        llguidance intersects those with `result`, which must not close an object or add a subschema
        that does not apply. It also allows a comma when `pattern` has no other key left.
        """
        longer_key = {"type": "string", "pattern": pattern, "minLength": max(map(len, named)) + 1}
        return (
            bool(re.search(r'"(\$ref|properties)"', json.dumps(result)))
            or any({*map(id, nodes)} - {id(True), *map(id, own)} for own in named.values())
            or self._expander.are_disjoint(Branch((longer_key,)), Branch(), path)
        )

    def _list_keys(
        self, branch: Branch, path: str
    ) -> tuple[dict[str, bool], dict[str, list[Node]], list[Node]]:
        """Return whether each name is allowed, and the subschemas of each pattern and the rest."""
        additional = branch.get_all("additionalProperties")
        patterns = {
            pattern: [
                part.get("patternProperties", {}).get(
                    pattern, part.get("additionalProperties", True)
                )
                for part in branch.parts
            ]
            for declared in branch.get_all("patternProperties")
            for pattern in declared
        }
        names = dict.fromkeys(branch.names, True)
        has_enough_names = len(names) >= max(branch.get_all("minProperties"), default=0)
        is_declared = patterns or (any(branch.get_all("properties")) and has_enough_names)
        if is_declared and not additional and branch.values is None:
            additional = [False]
        keys = self._expander.expand_nodes(branch.get_all("propertyNames"), path)
        keys = [key for key in keys if "string" in key.types]
        if any(key.choices for key in keys):
            raise create_schema_error(path, "oneOf in propertyNames cannot be enforced; use anyOf")
        key_patterns = [_build_key_pattern(key, path) for key in keys if key.values is None]
        if "" in key_patterns:
            return names, patterns, additional
        listed = [value for key in keys for value in (key.values or {}).values()]
        if patterns or not any(node is False for node in additional):
            names |= {name: True for name in listed if isinstance(name, str)}
        names = {
            name: any(self._expander.allows_key(k, name, path) for k in keys) for name in names
        }
        if patterns and key_patterns:
            raise create_schema_error(path, "propertyNames cannot restrict patternProperties")
        union = "|".join(key_patterns)
        return names, {union: additional} if union else {}, [False]

    def _narrow_array(self, branch: Branch, path: str) -> Schema:
        # Before draft 2020-12, a list in `items` was the prefix, and `additionalItems` the rest.
        layouts = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (part.get("prefixItems", []), part.get("items", True))
            for part in branch.parts
        ]
        item_nodes = [rest for _, rest in layouts if rest is not True]
        result: Schema = {}
        for index in range(max((len(prefix) for prefix, _ in layouts), default=0)):
            nodes = [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            result.setdefault("prefixItems", []).append(
                self._narrow_nodes(nodes, f"{path}[{index}]")
            )
        if item_nodes:
            result["items"] = self._narrow_nodes(item_nodes, f"{path}[*]")
        if any(branch.get_all("uniqueItems")) and min(branch.get_all("maxItems"), default=2) > 1:
            keyed = [item.values for item in self._expander.expand_nodes(item_nodes, path)]
            values = {key: value for item in keyed for key, value in (item or {}).items()}.values()
            if None in keyed or len(values) > _MAX_SET_SIZE or "prefixItems" in result:
                reason = f"uniqueItems needs items from an enum of at most {_MAX_SET_SIZE} values"
                raise create_schema_error(path, reason)
            result["enum"] = _list_subsets(values)
        return result


def _list_subsets[Item](items: Collection[Item]) -> list[tuple[Item, ...]]:
    sizes = range(len(items) + 1)
    return [subset for size in sizes for subset in itertools.combinations(items, size)]


def _list_key_subsets(branch: Branch, properties: dict[str, Node]) -> list[Schema]:
    """List the choices of optional properties, since llguidance counts only required ones."""
    optional = [name for name in properties if name not in branch.required]
    is_counted = branch.get_all("minProperties") or branch.get_all("maxProperties")
    if not (is_counted and 0 < len(optional) <= _MAX_SET_SIZE):
        return []
    return [
        {"required": subset, "properties": {name: name in subset for name in optional}}
        for subset in _list_subsets(optional)
    ]


def _build_key_pattern(key: Branch, path: str) -> str:
    """Return the regex for a branch of `propertyNames`, or "" if it allows every key."""
    formats = [FORMAT_PATTERNS[name] for name in key.get_all("format") if name in FORMAT_PATTERNS]
    patterns = set(key.get_all("pattern") or formats)
    min_length = int(max(key.get_all("minLength"), default=0))
    max_length = min(map(int, key.get_all("maxLength")), default="")
    if min_length or max_length != "":
        patterns.add(f"^(?s:.{{{min_length},{max_length}}})$")
    if len(patterns) > 1:
        raise create_schema_error(path, "propertyNames needs one pattern or one range of lengths")
    return "".join(patterns)
