"""The routes, as /openapi.json declares them."""

from tests.release.describe.shapes import describe_schema, resolve


def _describe_content(holder, document, is_input):
    return {
        media_type: describe_schema(content.get("schema", {}), document, is_input)
        for media_type, content in holder.get("content", {}).items()
    }


def _describe_operation(operation, document):
    parameters = {}
    for listed in operation.get("parameters", ()):
        parameter = resolve(listed, document)
        facts = describe_schema(parameter["schema"], document)
        if parameter.get("required"):
            facts["required"] = True
        parameters[f"{parameter['in']} {parameter['name']}"] = facts
    answers = {status: resolve(a, document) for status, a in operation["responses"].items()}
    success = answers.get("200", {})
    return {
        "id": operation["operationId"],
        "parameters": parameters,
        "body": _describe_content(operation.get("requestBody", {}), document, is_input=True),
        "statuses": sorted(answers),
        "headers": sorted(name.lower() for name in success.get("headers", ())),
        "answer": _describe_content(success, document, is_input=False),
    }


def describe_routes(document):
    return {
        f"{method.upper()} {path}": _describe_operation(operation, document)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
