"""The bodies of requests and of errors, as OpenAI and text-embeddings-inference have them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


def _listed(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("token ids belong to another model's tokenizer, so send the texts")
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1, fail_fast=True), BeforeValidator(_listed)]
Dimensions = Annotated[int, Field(ge=1)] | None


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class OpenAiRequest(Body):
    input: Texts
    model: str | None = None  # a server has one
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Dimensions = None


class _TeiRequest(Body):
    truncate: bool | None = None
    truncation_direction: Literal["Right", "right"] = "Right"


class EmbedRequest(_TeiRequest):
    inputs: Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Dimensions = None


class RerankRequest(_TeiRequest):
    query: Text
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


class RefusalError(Exception):
    """An answer other than 200. Its message never quotes a text."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        self.status, self.message, self.field = status, message, field

    @staticmethod
    def of_body(error: ValidationError) -> "RefusalError":
        first = error.errors(include_input=False)[0]
        if not first["loc"]:
            return RefusalError(400, f"{first['msg']}. Send a JSON object.")
        return RefusalError(
            422, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.", str(first["loc"][0])
        )

    def for_openai(self) -> tuple[int, dict[str, Any]]:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(self.status)
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(self.status)
        error = {"message": self.message, "type": kind or "invalid_request_error"}
        status = 400 if self.status in (422, 424) else self.status
        return status, {"error": error | {"param": self.field, "code": code}}

    def for_tei(self) -> tuple[int, dict[str, Any]]:
        kind = {424: "Backend", 429: "Overloaded", 500: "Backend"}.get(self.status, "Validation")
        return self.status, {"error": self.message, "error_type": kind}
