"""The parts of the OpenAPI file that FastAPI cannot infer, because the server reads its bodies itself."""

from typing import Any

from fastapi import FastAPI

from adjudge.schema import Request
from adjudge.server.refusals import Invalid, Refused

_EXAMPLE = {
    "model": "jev-latest",
    "state": "I was charged twice for my order and nobody has replied.",
    "questions": {
        "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": None}},
        "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["can wait", "this week", "today"]},
        "unhappy": {"type": "noul", "instructions": "Is the customer unhappy?"},
    },
}
_REASONS = {
    400: "Too many tokens (`max_tokens_exceeded`), or an unknown model",
    401: "The API key is missing or wrong",
    403: "The Host header is not allowed, or the caller is another site's page",
    408: "The body stopped arriving",
    413: "The body is too large, before or after decompression",
    415: "Content-Encoding is not zstd or gzip",
    422: "The request is invalid",
    429: "The queue is full; see retry-after",
    500: "The engine failed",
    503: "The model is still loading",
}

KEYED: dict[str, Any] = {"security": [{"key": []}, {}]}


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The documented responses with the given statuses; by default, all."""
    return {
        status: {"description": _REASONS[status], "model": Invalid if status == 422 else Refused}
        for status in statuses or _REASONS
    }


def describe(app: FastAPI) -> dict[str, Any]:
    """The whole file."""
    document = FastAPI.openapi(app)
    request = Request.model_json_schema(ref_template="#/components/schemas/{model}")
    definitions = request.pop("$defs")
    for question in ("Choice", "Score", "Noul"):  # Python fills in `type`; on the wire it has to be there
        definitions[question]["required"] = ["type", *definitions[question].get("required", [])]
    document["components"]["schemas"] |= definitions | {"Request": request}
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    reference = {"$ref": "#/components/schemas/Request"}
    form = {
        "type": "object",
        "description": "The request, and one part of raw bytes for each of its assets that names a `part`.",
        "properties": {"request": reference},
        "required": ["request"],
    }
    document["paths"]["/v1/systemone"]["post"]["requestBody"] = {
        "required": True,
        "content": {
            "application/json": {"schema": reference, "example": _EXAMPLE},
            "multipart/form-data": {"schema": form, "encoding": {"request": {"contentType": "application/json"}}},
        },
    }
    return document
