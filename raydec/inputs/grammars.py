"""Writes and checks the grammar of a request that has an output format, or tool calls to enforce."""

from raydec.core.errors import RequestError
from raydec.inputs.request import GenerationRequest
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState
from raydec.text.parsers.enforceable import SOMETIMES_ENFORCED
from raydec.text.parsers.grammar import write_grammar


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
    if options is None:  # output that isn't parsed must not contain tags
        chat_format = ChatFormat("", {})
        options = ParserOptions(ParserState.CONTENT)
    output_format = request.output_format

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
