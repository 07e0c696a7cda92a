"""Incremental detokenisation and stop strings, however tokens are grouped into steps."""

from hypothesis import given
from hypothesis import strategies as st

from raydec import SamplingParams
from raydec.core.request import RequestUpdate, SpeculationStats
from raydec.core.sampling import MAX_STOPS
from raydec.text.stream import TextStream
from tests.checkpoints import VOCAB


def chunks(tokenizer, tokens, size, stops=()):
    """Streams `tokens` in steps of `size`, and returns the text that each step released."""
    stream = TextStream(tokenizer, SamplingParams(stop=stops), [])
    pieces = []
    for first in range(0, len(tokens), size):
        ending = "length" if first + size >= len(tokens) else None
        pieces.append(
            stream.push(RequestUpdate("a", tokens[first : first + size], [], SpeculationStats(), 0, ending)).text
        )
        if stream.finish_reason:
            break
    return pieces


@given(text=st.text("ab 🎉𠮷é\n", min_size=1), size=st.integers(1, 5))
def test_characters_that_span_tokens_arrive_whole(tokenizer, text, size):
    assert "".join(chunks(tokenizer, tokenizer.encode(text), size)) == text


@given(tokens=st.lists(st.integers(0, VOCAB - 1), min_size=1), size=st.integers(1, 5))
def test_any_tokens_stream_to_the_same_text_as_decoding_them_at_once(tokenizer, tokens, size):
    assert "".join(chunks(tokenizer, tokens, size)) == tokenizer.decode(tokens)


@given(
    text=st.text("ab🎉", min_size=1), stops=st.lists(st.text("ab🎉", min_size=1, max_size=5)), size=st.integers(1, 5)
)
def test_text_ends_before_the_first_stop_to_complete(tokenizer, text, stops, size):
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[1]] if found else text
    assert "".join(chunks(tokenizer, tokenizer.encode(text), size, stops[:MAX_STOPS])) == expected
