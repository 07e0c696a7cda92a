"""Translates OpenAI's request bodies into the request types of `raydec.inputs`. Nothing here needs the model."""

import secrets
from dataclasses import fields, replace
from typing import Any, NamedTuple

from raydec.api.body import parse_json_object
from raydec.api.openai.chat_schemas import ChatBody, ConversationBody, Message, NamedToolChoice, TokenizeBody, ToolCall
from raydec.api.openai.schemas import CompletionBody, Content, GenerationBody, ResponseFormat
from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams
from raydec.inputs.request import MAX_CHOICES, ChatInput, CompletionInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition, check_schema_size, check_unique_names
from raydec.text.parsers.grammar import OutputFormat
from raydec.text.parsers.history import TemplateMessage

# OpenAI's default length for a completion. A chat answer runs until the context is full.
_DEFAULT_COMPLETION_TOKENS = 16
_REQUEST_ID_BYTES = 12
# A key of `logit_bias` with more digits than this is no token id, and is not worth converting to an integer.
_MAX_TOKEN_ID_DIGITS = 9


def parse_chat(body: ChatBody) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    sampling = _sampling_params(body, max_tokens=body.max_completion_tokens or body.max_tokens, logprobs=logprobs)

    tools = _tools(body)
    check_unique_names(tools)
    tool_choice = _tool_choice(body)
    tool_choice.check(tools)
    chat = replace(_chat_input(body), tool_choice=tool_choice)
    return _generation_request(body, chat, sampling, id_prefix="chatcmpl", prompt_field="messages")


def parse_completion(body: CompletionBody) -> GenerationRequest:
    sampling = _sampling_params(body, max_tokens=_completion_max_tokens(body), logprobs=body.logprobs)
    if body.suffix and body.echo:
        raise RequestError("suffix", "can't be combined with echo")
    prompts = body.prompts
    if len(prompts) * (body.n or 1) > MAX_CHOICES:
        raise RequestError("prompt", f"a request may ask for up to {MAX_CHOICES} choices over all of its prompts")
    completion = CompletionInput(prompts, body.suffix or "", add_special_tokens=body.add_special_tokens is not False)
    score_prompt = bool(body.echo) and body.logprobs is not None
    return _generation_request(
        body, completion, sampling, id_prefix="cmpl", prompt_field="prompt", score_prompt=score_prompt
    )


def parse_tokenize(body: TokenizeBody) -> str | ChatInput:
    """Returns the text or the conversation to tokenise."""
    if body.prompt is not None and not body.messages:
        return body.prompt
    if body.prompt is None and body.messages:
        return replace(_chat_input(body), add_generation_prompt=body.add_generation_prompt)
    raise RequestError("prompt", "give either a prompt or messages")


def _generation_request(
    body: GenerationBody,
    model_input: ChatInput | CompletionInput,
    sampling: SamplingParams,
    *,
    id_prefix: str,
    prompt_field: str,
    score_prompt: bool = False,
) -> GenerationRequest:
    """Completes a request with the fields that chat and completions share."""
    prediction = None
    output_format = None
    output_format_field = ""
    deferred_error = None
    try:
        if body.prediction:
            prediction = _content_text(body.prediction.content, "prediction.content", separator="")
        if requested := _requested_format(body):
            output_format = _output_format(requested)
            output_format_field = requested.field
    except RequestError as error:
        deferred_error = error

    return GenerationRequest(
        id=f"{id_prefix}-{secrets.token_hex(_REQUEST_ID_BYTES)}",
        input=model_input,
        sampling=sampling,
        n=body.n or 1,
        output_format=output_format,
        prediction=prediction,
        score_prompt=score_prompt,
        max_depth=body.speculation.max_depth if body.speculation else None,
        drafter=body.speculation.drafter if body.speculation else None,
        learn=body.speculation.learn if body.speculation else None,
        cache_salt=body.cache_salt or "",
        priority=body.priority or 0,
        deadline_seconds=body.deadline_ms / 1000 if body.deadline_ms else None,
        prompt_field=prompt_field,
        output_format_field=output_format_field,
        deferred_error=deferred_error,
    )


def _completion_max_tokens(body: CompletionBody) -> int:
    if body.echo_only:
        return 1  # the engine always generates a token, and the response leaves it out
    if body.max_completion_tokens:
        return body.max_completion_tokens
    if body.max_tokens is not None:
        return body.max_tokens
    return max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens or 0)


def _sampling_params(body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
    """Takes every other sampling parameter from the body's field of the same name. Null means the default."""
    logit_bias = {}
    for key, bias in (body.logit_bias or {}).items():
        if not (key.isascii() and key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS):
            raise RequestError("logit_bias", "its keys must be token ids")
        logit_bias[int(key)] = bias
    values = {parameter.name: getattr(body, parameter.name, None) for parameter in fields(SamplingParams)}
    values.update(max_tokens=max_tokens, logprobs=logprobs, logit_bias=logit_bias)
    return SamplingParams(**{name: value for name, value in values.items() if value is not None})


def _chat_input(body: ConversationBody) -> ChatInput:
    return ChatInput(
        messages=[_message(message, f"messages.{index}") for index, message in enumerate(body.messages)],
        tools=[] if body.tool_choice == "none" else _tools(body),  # a model that may call no tool is shown none
        reasoning_effort=body.reasoning_effort,
        template_variables=body.chat_template_kwargs or {},
    )


def _tools(body: ConversationBody) -> list[ToolDefinition]:
    functions = [tool.function for tool in body.tools or ()]
    return [ToolDefinition(each.name, each.description, each.parameters, bool(each.strict)) for each in functions]


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    single = body.parallel_tool_calls is False
    if not isinstance(choice, NamedToolChoice):
        return ToolChoice(required=choice == "required", single=single)
    if choice.type == "function" and choice.function:
        return ToolChoice([choice.function.name], required=True, single=True)
    if choice.type == "allowed_tools" and choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return ToolChoice(names, required=choice.allowed_tools.mode == "required", single=single)
    raise RequestError(f"tool_choice.{choice.type}", "is missing")


def _message(message: Message, field: str) -> TemplateMessage:
    if message.role != "assistant":
        if message.content is None:
            raise RequestError(f"{field}.content", "is missing")
        if message.tool_calls:
            raise RequestError(f"{field}.tool_calls", "only an assistant message may have tool calls")
    role = "system" if message.role == "developer" else message.role
    content = _content_text(message.content or message.refusal or "", f"{field}.content", separator="\n")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_tool_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    """Decodes an earlier call's arguments.

    A length limit may have cut them short. They are then kept as text, so that the conversation can go on.
    """
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        parsed = parse_json_object(arguments.strip() or "{}")
        arguments = {"arguments": arguments} if parsed is None else parsed
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _content_text(content: Content, field: str, separator: str) -> str:
    """Joins the parts of a content. Each must be text."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        part_type = part.get("type")
        if part_type not in ("text", "refusal") or not isinstance(part.get(part_type), str):
            raise RequestError(field, f"only parts with text are supported, not this {str(part_type)[:40]!r} one")
        texts.append(part[part_type])
    return separator.join(texts)


class _RequestedFormat(NamedTuple):
    """One of the several fields with which a body can ask for an output format."""

    field: str
    kind: str  # as `structured_outputs` names it: "json", "json_object", "regex" or "choice"
    value: Any


def _requested_format(body: GenerationBody) -> _RequestedFormat | None:
    """Finds the field that asks for an output format, and refuses a body that has two."""
    structured = body.structured_outputs.model_dump(by_alias=True) if body.structured_outputs else {}
    candidates = [
        *(_RequestedFormat(f"structured_outputs.{kind}", kind, value) for kind, value in structured.items()),
        _RequestedFormat("guided_json", "json", body.guided_json),
        _RequestedFormat("guided_regex", "regex", body.guided_regex),
        _RequestedFormat("guided_choice", "choice", body.guided_choice),
        _RequestedFormat("response_format", "json", _response_format_schema(body.response_format)),
    ]
    requested = [each for each in candidates if each.value is not None and each.value is not False]
    if len(requested) > 1:
        raise RequestError(requested[0].field, f"can't be combined with {requested[1].field}")
    return requested[0] if requested else None


def _response_format_schema(response_format: ResponseFormat | None) -> dict[str, Any] | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.json_schema:
        return response_format.json_schema.schema_
    if response_format.schema_:
        return response_format.schema_
    if response_format.type == "json_schema":
        raise RequestError("response_format.json_schema", "is missing")
    return {"type": "object"}


def _output_format(requested: _RequestedFormat) -> OutputFormat:
    field, kind, value = requested
    check_schema_size(value, field)
    match kind:
        case "regex":
            num_trailing_backslashes = len(value) - len(value.rstrip("\\"))
            if num_trailing_backslashes % 2:  # llguidance would silently drop it
                raise RequestError(field, "ends in a lone backslash")
            return OutputFormat(regex=value)
        case "choice":
            return OutputFormat(choices=value)
        case "json_object":
            return OutputFormat(schema={"type": "object"})
        case _:
            schema = parse_json_object(value) if isinstance(value, str) else value
            if schema is None:
                raise RequestError(field, "is not a JSON object")
            return OutputFormat(schema=schema)
