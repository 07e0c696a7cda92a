"""Writes and checks the grammar of a request that has an output format, or tool calls to enforce."""

from raydec.core.errors import RequestError
from raydec.inputs.request import ChatInput, GenerationRequest
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState, ToolCallFormat
from raydec.text.parsers.enforceable import SOMETIMES_ENFORCED
from raydec.text.parsers.grammar import OutputFormat, write_grammar

# A grammar rules a tag's token out. Where a model also spells the tag, it would then open with that instead.
_NOT_OPENING_WITH_A_TAG = OutputFormat(regex=r"\s*([^<\s](?s:.*))?")
_NOT_OPENING_WITH_JSON = OutputFormat(regex=r"\s*([^{\s](?s:.*))?")  # for Llama, whose calls need no tag


def _text_without_calls(chat_format: ChatFormat) -> OutputFormat | None:
    if chat_format.tool_call_format is ToolCallFormat.LLAMA:
        return _NOT_OPENING_WITH_JSON
    spells_opener = any(chat_format.marker(opener) == opener for opener in chat_format.tool_call_openers)
    is_harmony = chat_format.tool_call_format is ToolCallFormat.HARMONY
    return _NOT_OPENING_WITH_A_TAG if spells_opener and not is_harmony else None


def build_grammar(
    compiler: GrammarCompiler, chat_format: ChatFormat, request: GenerationRequest, options: ParserOptions | None
) -> tuple[str, list[str]]:
    """Returns the grammar, and a warning if it leaves out part of a schema.

    It is compiled here, so that a bad one is refused before the request is queued.
    """
    if request.sampling.min_tokens or request.sampling.ignore_eos:
        field = "min_tokens" if request.sampling.min_tokens else "ignore_eos"
        problem = "can't be combined with an output format or an enforced tool call, which decides where to stop"
        raise RequestError(field, problem)
    output_format = request.output_format
    if isinstance(request.input, ChatInput) and request.input.forbids_tool_calls:
        output_format = output_format or _text_without_calls(chat_format)
    if options is None:  # output that isn't parsed must not contain tags
        chat_format = ChatFormat("", {})
        options = ParserOptions(ParserState.CONTENT)

    def checked(options: ParserOptions, field: str, waived: frozenset[str]) -> tuple[str, set[str], frozenset[str]]:
        try:
            grammar, left_out = write_grammar(chat_format, options, output_format, waived)
            compiler.check(grammar, field)
        except RequestError as error:
            named = {keyword for keyword in SOMETIMES_ENFORCED if keyword in error.problem} - waived
            if named and field != "tools" and output_format and not output_format.strict:
                return checked(options, field, waived | named)
            raise RequestError(field, error.problem) from None
        return grammar, left_out, waived

    waived = frozenset[str]()
    if output_format:  # first without the tools, so that an error names the field at fault
        grammar, left_out, waived = checked(ParserOptions(options.initial_state), request.output_format_field, waived)
    if options.tools or not output_format:
        grammar, left_out, _ = checked(options, "tools", waived)
    warning = f"{request.output_format_field}: not enforced, or only in part: {', '.join(sorted(left_out))}"
    return grammar, [warning] if left_out else []
