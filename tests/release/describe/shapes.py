"""The fields of JSON, from a value or from a schema."""


def shape_of(value):
    """Names and types, without the values. A list's items are described by their places."""
    if isinstance(value, dict):
        return {name: shape_of(item) for name, item in value.items()}
    if isinstance(value, list):
        return {f"[{place}]": shape_of(item) for place, item in enumerate(value)}
    return "str" if isinstance(value, str) else type(value).__name__


def describe_schema(schema, document, is_input=True):
    """Fields, choices and defaults, however references and unions spell them."""
    described = {}
    for branch in _branches(schema, document):
        if choices := branch.get("enum"):
            described.setdefault("choices", []).extend(choices)
        if is_input and branch.get("default") is not None:
            described["default"] = branch["default"]
        for name, field in branch.get("properties", {}).items():
            facts = describe_schema(field, document, is_input)
            if is_input and name in branch.get("required", ()):
                facts["required"] = True
            described.setdefault("fields", {})[name] = facts
    return described


def _branches(schema, document):
    yield schema
    inner = [part for union in ("anyOf", "oneOf", "allOf") for part in schema.get(union, ())]
    if isinstance(schema.get("items"), dict):
        inner.append(schema["items"])
    if "$ref" in schema:
        inner.append(resolve(schema, document))
    for part in inner:
        yield from _branches(part, document)


def resolve(node, document):
    if "$ref" not in node:
        return node
    for step in node["$ref"].split("/")[1:]:
        document = document[step]
    return document
