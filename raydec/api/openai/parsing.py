"""Translates OpenAI's request bodies into the request types of `raydec.inputs`. Nothing here needs the model."""

from typing import Any, NamedTuple

from raydec.api.body import parse_json_object
from raydec.api.conversation import content_text, template_tool_call
from raydec.api.openai.chat_schemas import ChatBody, ConversationBody, Message, NamedToolChoice, TokenizeBody
from raydec.api.openai.schemas import ChoicesBody, CompletionBody, ResponseFormat
from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams
from raydec.inputs.request import MAX_CHOICES, ChatInput, CompletionInput, GenerationRequest
from raydec.inputs.tools import ToolChoice, ToolDefinition, check_schema_size, check_tools
from raydec.text.parsers.grammar import OutputFormat
from raydec.text.parsers.history import TemplateMessage

# OpenAI's default length for a completion. A chat answer runs until the context is full.
_DEFAULT_COMPLETION_TOKENS = 16


def parse_chat(body: ChatBody) -> GenerationRequest:
    wants_logprobs = bool(body.top_logprobs) if body.logprobs is None else body.logprobs
    logprobs = (body.top_logprobs or 0) if wants_logprobs else None
    max_tokens = body.max_completion_tokens or body.max_tokens or None
    sampling = body.sampling_params(max_tokens=max_tokens, logprobs=logprobs)

    tools, tool_choice = _tools(body), _tool_choice(body)
    check_tools(tools, tool_choice)
    chat = _chat_input(body, tools, tool_choice)
    return _generation_request(body, chat, sampling, id_prefix="chatcmpl-", prompt_field="messages")


def parse_completion(body: CompletionBody) -> GenerationRequest:
    sampling = body.sampling_params(max_tokens=_completion_max_tokens(body), logprobs=body.logprobs)
    if body.suffix and body.echo:
        raise RequestError("suffix", "can't be combined with echo")
    prompts = body.prompts
    if len(prompts) * (body.n or 1) > MAX_CHOICES:
        raise RequestError("prompt", f"a request may ask for up to {MAX_CHOICES} choices over all of its prompts")
    completion = CompletionInput(prompts, body.suffix or "", add_special_tokens=body.add_special_tokens is not False)
    score_prompt = bool(body.echo) and body.logprobs is not None
    return _generation_request(
        body, completion, sampling, id_prefix="cmpl-", prompt_field="prompt", score_prompt=score_prompt
    )


def parse_tokenize(body: TokenizeBody) -> str | ChatInput:
    """Returns the text or the conversation to tokenise."""
    if body.prompt is not None and not body.messages:
        return body.prompt
    if body.prompt is None and body.messages:
        return _chat_input(body, _tools(body), ToolChoice([] if body.tool_choice == "none" else None))
    raise RequestError("prompt", "give either a prompt or messages")


def _generation_request(
    body: ChoicesBody,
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
            prediction = content_text(body.prediction.content, "prediction.content", separator="")
        if requested := _requested_format(body):
            output_format = _output_format(requested)
            output_format_field = requested.field
    except RequestError as error:
        deferred_error = error

    return body.generation_request(
        id_prefix,
        input=model_input,
        sampling=sampling,
        n=body.n or 1,
        output_format=output_format,
        prediction=prediction,
        score_prompt=score_prompt,
        prompt_field=prompt_field,
        output_format_field=output_format_field,
        deferred_error=deferred_error,
    )


def _completion_max_tokens(body: CompletionBody) -> int:
    if body.echo_only:
        return 1  # the engine always generates a token, and the response leaves it out
    if body.max_completion_tokens:
        return body.max_completion_tokens
    if body.max_tokens:
        return body.max_tokens
    return max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens or 0)


def _chat_input(body: ConversationBody, tools: list[ToolDefinition], tool_choice: ToolChoice) -> ChatInput:
    return ChatInput(
        messages=[_message(message, f"messages.{index}") for index, message in enumerate(body.messages)],
        tools=tools,
        tool_choice=tool_choice,
        reasoning_effort=body.reasoning_effort,
        template_variables=body.chat_template_kwargs or {},
        documents=body.documents or [],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _tools(body: ConversationBody) -> list[ToolDefinition]:
    functions = [tool.function for tool in body.tools or ()]
    return [ToolDefinition(each.name, each.description, each.parameters, bool(each.strict)) for each in functions]


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    single = body.parallel_tool_calls is False
    if not isinstance(choice, NamedToolChoice):
        return ToolChoice.from_mode(choice, single)
    if choice.type == "function" and choice.function:
        return ToolChoice([choice.function.name], required=True, single=True)
    if choice.type == "allowed_tools" and choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return ToolChoice(names, required=choice.allowed_tools.mode == "required", single=single)
    raise RequestError(f"tool_choice.{choice.type}", "is missing")


def _message(message: Message, field: str) -> TemplateMessage:
    if message.role != "assistant":
        if message.content is None and message.role != "tool":
            raise RequestError(f"{field}.content", "is missing")
        if message.tool_calls:
            raise RequestError(f"{field}.tool_calls", "only an assistant message may have tool calls")
    role = "system" if message.role == "developer" else message.role
    content = content_text(message.content or message.refusal or "", f"{field}.content")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [
            template_tool_call(call.id, call.function.name, call.function.arguments)
            for call in message.tool_calls or ()
        ],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


class _RequestedFormat(NamedTuple):
    """One of the several fields with which a body can ask for an output format."""

    field: str
    kind: str  # as `structured_outputs` names it: "json", "json_object", "regex", "choice" or "grammar"
    value: Any
    strict: bool = False


def _requested_format(body: ChoicesBody) -> _RequestedFormat | None:
    """Finds the field that asks for an output format, and refuses a body that has two."""
    structured = body.structured_outputs.model_dump(by_alias=True) if body.structured_outputs else {}
    named_schema = body.response_format.json_schema if body.response_format else None
    is_strict = bool(named_schema and named_schema.strict)
    candidates = [
        *(_RequestedFormat(f"structured_outputs.{kind}", kind, value) for kind, value in structured.items()),
        _RequestedFormat("guided_json", "json", body.guided_json),
        _RequestedFormat("guided_regex", "regex", body.guided_regex),
        _RequestedFormat("guided_choice", "choice", body.guided_choice),
        _RequestedFormat("guided_grammar", "grammar", body.guided_grammar),
        _RequestedFormat("grammar", "grammar", body.grammar),
        _RequestedFormat("response_format", "json", _response_format_schema(body.response_format), is_strict),
    ]
    requested = [each for each in candidates if each.value not in (None, False, "")]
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
    field, kind, value, is_strict = requested
    check_schema_size(value, field)
    match kind:
        case "regex":
            return OutputFormat(regex=value)
        case "grammar":
            return OutputFormat(grammar=value)
        case "choice":
            return OutputFormat(choices=value)
        case "json_object":
            return OutputFormat(schema={"type": "object"})
        case _:
            schema = parse_json_object(value) if isinstance(value, str) else value
            if schema is None:
                raise RequestError(field, "is not a JSON object")
            return OutputFormat(schema=schema, strict=is_strict)
