"""Expand `$ref`, `allOf`, `anyOf` and `oneOf` into a union of intersections of plain schemas."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, get_args

import msgspec
import re2
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from playground.sampling.json_schema.keywords import (
    Schema,
    create_schema_error,
    find_compile_error,
    select_simple_keywords,
)

type Node = Schema | bool

_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_Length = Annotated[float, msgspec.Meta(ge=0, lt=2**64)]
_TYPES = frozenset(get_args(_Type))
_UNSUPPORTED_KEYWORDS = {
    *("not", "then", "else", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_MAX_STEP_COUNT = 200_000  # Bounds the time that one schema takes, to about a second.
_COMPILE_STEP_COUNT, _SEARCH_STEP_COUNT = 150, 5  # The steps in a call of llguidance, and of RE2.
_MAX_TAG_DEPTH = 3  # The levels of nested objects that are searched for a `oneOf`'s tag.
_RE2_OPTIONS = re2.Options()
_RE2_OPTIONS.log_errors = False


class _KeywordTypes(msgspec.Struct, rename="camel"):
    """The types of the keywords that this package reads. llguidance checks the others."""

    type: _Type | list[_Type] = "null"
    ref: str = msgspec.field(default="", name="$ref")
    all_of: Sequence[Node] = ()
    any_of: Sequence[Node] = ()
    one_of: Sequence[Node] = ()
    enum: Sequence[Any] = ()
    properties: dict[str, Node] = {}
    pattern_properties: dict[str, Node] = {}
    additional_properties: Node = True
    property_names: Node = True
    required: Sequence[str] = ()
    min_properties: float = 0
    items: Node | list[Node] = True
    prefix_items: Sequence[Node] = ()
    additional_items: Node = True
    unique_items: bool = False
    max_items: float = 0
    pattern: str = ""
    format: str = ""
    min_length: _Length = 0
    max_length: _Length = 0


_KEYWORDS = {field.encode_name for field in msgspec.structs.fields(_KeywordTypes)}
_KEYWORDS -= {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class Branch:
    """The values that match every schema in `parts`, whose combining keywords are ignored.

    For each `(members, index)` in `choices`, a value must match no member but that at `index`.
    """

    parts: tuple[Schema, ...] = ()
    choices: tuple[tuple[list[Node], int], ...] = ()

    def __and__(self, other: Branch) -> Branch:
        parts = {id(part): part for part in self.parts + other.parts}
        return Branch(tuple(parts.values()), self.choices + other.choices)

    def get_all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def types(self) -> frozenset[str]:
        types = _TYPES
        for value in self.get_all("type"):
            names = {value} if isinstance(value, str) else set(value)
            types &= names | {"integer"} if "number" in names else names
        return types

    @cached_property
    def values(self) -> dict[Any, Any] | None:
        """The values that `const` and `enum` allow, by a hashable key, or None for any value."""
        common = None
        for values in [[value] for value in self.get_all("const")] + self.get_all("enum"):
            keyed = {_create_value_key(value): value for value in values}
            common = keyed if common is None else {k: v for k, v in common.items() if k in keyed}
        return common

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.get_all("required") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """The names in `properties` and `required`, in order."""
        declared = (name for names in self.get_all("properties") for name in names)
        return dict.fromkeys(declared) | self.required


def _create_value_key(value: Any) -> Any:
    """Return a key that is equal for equal JSON values, such as 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, _create_value_key(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_create_value_key, value))
    return json.dumps(value) if isinstance(value, bool | str) else value


class BranchExpander:
    """Expands the subschemas of `root`. Each `path` parameter is a JSONPath for error messages."""

    def __init__(self, root: Schema) -> None:
        self._step_count = 0
        self._resolvers: dict[int, Any] = {}  # By the `id` of each object that has a `$ref`.
        self._branches: dict[int, list[Branch]] = {}  # By the `id` of each expanded subschema.
        specification = DRAFT202012.detect(root) if isinstance(root.get("$schema"), str) else None
        resource = (specification or DRAFT202012).create_resource(root)
        self._index_references(root, Registry().with_resource("", resource).resolver())

    def _index_references(self, value: Any, resolver: Any) -> None:
        if isinstance(value, dict):
            if isinstance(value.get("$id"), str) and not value["$id"].startswith("#"):
                resolver = resolver.in_subresource(DRAFT202012.create_resource(value))
            if "$ref" in value:
                self._resolvers[id(value)] = resolver
            value = list(value.values())
        for child in value if isinstance(value, list) else ():
            self._index_references(child, resolver)

    def count_steps(self, count: int, path: str) -> None:
        self._step_count += count
        if self._step_count > _MAX_STEP_COUNT:
            raise create_schema_error(path, "there are too many combinations of subschemas")

    def expand_nodes(self, nodes: Sequence[Node], path: str) -> list[Branch]:
        """Return the branches of the intersection of `nodes`."""
        return self._intersect_unions([self._expand_node(node, path) for node in nodes], path)

    def _intersect_unions(self, unions: list[list[Branch]], path: str) -> list[Branch]:
        branches, *others = unions or [[Branch()]]
        self.count_steps(len(branches), path)
        for union in others:
            self.count_steps(len(union) * sum(1 + len(b.parts + b.choices) for b in branches), path)
            branches = [left & right for left in branches for right in union]
        return branches

    def _expand_node(self, node: Node, path: str) -> list[Branch]:
        if isinstance(node, bool):
            return [Branch()] * node
        if id(node) not in self._branches:
            try:
                msgspec.convert(node, _KeywordTypes)
            except msgspec.ValidationError as error:
                reason = str(error).replace(" - at `$.", ", in `")
                raise create_schema_error(path, f"the schema is invalid: {reason}") from None
            unions = list(self._list_unions(node, path))
            self._branches[id(node)] = self._intersect_unions(unions, path)
        return self._branches[id(node)]

    def _list_unions(self, schema: Schema, path: str) -> Iterator[list[Branch]]:
        if "properties" not in schema and (
            select_simple_keywords(schema) or schema.keys() & _KEYWORDS
        ):
            yield [Branch((schema,))]
        for key, value in schema.items():  # This order is that of the output's properties.
            match key, value:
                case "properties", _:
                    yield [Branch((schema,))]
                case "not", _ if value == {} or value is True:
                    yield []
                case _ if key in _UNSUPPORTED_KEYWORDS:
                    raise create_schema_error(path, f"the keyword {key} cannot be enforced")
                case "$ref", _:
                    yield self._expand_node(self._resolve_reference(schema, path), path)
                case "allOf", _:
                    yield self.expand_nodes(value, path)
                case "anyOf" | "oneOf", _:
                    unions = [self._expand_node(member, path) for member in value]
                    self.count_steps(sum(map(len, unions)), path)
                    is_exclusive = key == "oneOf" and not _are_distinct_constants(unions)
                    yield [
                        branch & Branch((), ((value, index),)) if is_exclusive else branch
                        for index, union in enumerate(unions)
                        for branch in union
                    ]
                case "discriminator", {"propertyName": str(name)}:
                    yield [Branch(({"required": [name]},))]

    def _resolve_reference(self, schema: Schema, path: str) -> Node:
        try:
            target: Node = self._resolvers[id(schema)].lookup(schema["$ref"]).contents
        # `referencing` raises built-in errors for a malformed schema or URI.
        except Unresolvable, AttributeError, TypeError, ValueError:
            raise create_schema_error(path, f"$ref {schema['$ref']} is not in the schema") from None
        return target

    def list_property_nodes(self, branch: Branch, name: str, path: str) -> list[Node]:
        """Return the subschemas that apply to the property `name`."""
        nodes = []
        for part in branch.parts:
            patterns = part.get("patternProperties", {})
            self.count_steps(1 + _SEARCH_STEP_COUNT * len(patterns), path)
            matches = [part["properties"][name]] if name in part.get("properties", ()) else []
            matches += [node for key, node in patterns.items() if search_name(key, name, path)]
            nodes += matches or [part.get("additionalProperties", True)]
        return [node for node in nodes if node is not True]

    def allows_key(self, key: Branch, name: str, path: str) -> bool:
        """Return whether `name` matches `key`, a branch of `propertyNames`."""
        self.count_steps(1 + _SEARCH_STEP_COUNT * len(key.parts), path)
        return (
            (key.values is None or _create_value_key(name) in key.values)
            and all(len(name) >= length for length in key.get_all("minLength"))
            and all(len(name) <= length for length in key.get_all("maxLength"))
            and all(search_name(pattern, name, path) for pattern in key.get_all("pattern"))
        )

    def exclude_other_members(self, branch: Branch, path: str) -> Branch:
        """Narrow `branch` so that it matches only one member of each `oneOf`."""
        for members, index in branch.choices:
            for other_index, member in enumerate(members):
                for other in self._expand_node(member, path) if other_index != index else ():
                    if not self.are_disjoint(branch, other, path):
                        branch &= Branch((self._find_distinction(branch, other, path),))
        return branch

    def _find_distinction(self, branch: Branch, other: Branch, path: str) -> Schema:
        """Return a schema that requires or omits one property, so that `other` cannot match."""
        if "object" in branch.types and branch.values is None:
            omitted = [name for name in other.required if name not in branch.required]
            if undeclared := [name for name in omitted if name not in branch.names]:
                return {"type": "object", "properties": {undeclared[0]: False}}
            for name in branch.required | branch.names:
                if self._has_disjoint_property(branch, other, name, path, _MAX_TAG_DEPTH):
                    return {"type": "object", "required": [name]}
            if omitted:
                return {"type": "object", "properties": {omitted[0]: False}}
        raise create_schema_error(path, "a value can match several members of oneOf; use anyOf")

    def are_disjoint(
        self, left: Branch, right: Branch, path: str, depth: int = _MAX_TAG_DEPTH
    ) -> bool:
        """Return True only if no value matches both branches."""
        self.count_steps(1, path)
        types = left.types & right.types
        if not types:
            return True
        if left.values is not None and right.values is not None:
            return left.values.keys().isdisjoint(right.values.keys())
        if types == {"object"}:
            return depth > 0 and any(
                self._has_disjoint_property(left, right, name, path, depth - 1)
                for name in left.required | right.required
            )
        parts = [select_simple_keywords(part) for part in left.parts + right.parts]
        self.count_steps(_COMPILE_STEP_COUNT + len(str(parts)) // 10, path)
        # With `lenient`, llguidance ignores an unknown format.
        error = find_compile_error({"allOf": [{}, *parts], "x-guidance": {"lenient": True}})
        return "Unsatisfiable schema" in error

    def _has_disjoint_property(
        self, left: Branch, right: Branch, name: str, path: str, depth: int
    ) -> bool:
        lefts, rights = (
            self.expand_nodes(self.list_property_nodes(branch, name, path), f"{path}.{name}")
            for branch in (left, right)
        )
        return all(self.are_disjoint(a, b, path, depth) for a in lefts for b in rights)


def _are_distinct_constants(unions: list[list[Branch]]) -> bool:
    values = [branch.values for union in unions for branch in union]
    keys = [key for keyed in values for key in keyed or ()]
    return None not in values and len(keys) == len(set(keys))


def search_name(pattern: str, name: str, path: str) -> bool:
    try:
        return bool(re2.search(pattern, name, _RE2_OPTIONS))
    except re2.error:
        raise create_schema_error(path, f"the key pattern {pattern} is not supported") from None
