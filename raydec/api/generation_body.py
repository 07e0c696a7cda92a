"""The fields that every route which generates text takes, whatever its wire format."""

import secrets
from dataclasses import fields
from typing import Any

from pydantic import Field

from raydec.api.body import FailFastList, JsonObject, RequestBody
from raydec.api.event_id import KEY_DIGITS
from raydec.core.errors import RequestError
from raydec.core.sampling import MODEL_DEFAULTED, SamplingParams
from raydec.inputs.request import GenerationRequest

# A key of `logit_bias` with more digits than this is no token id, and is not worth converting to an integer.
_MAX_TOKEN_ID_DIGITS = 9
# What front ends send for "no value", beside null.
_UNSET_VALUES = {
    "seed": (-1,),
    "n": (0,),
    "max_tokens": (-1,),
    "max_completion_tokens": (-1, 0),
    "max_output_tokens": (-1, 0),
    "repetition_penalty": (0,),
    "truncate_prompt_tokens": (0,),
}


class SpeculationOptions(JsonObject, extra="forbid"):
    """raydec's own options for one request's speculative decoding."""

    max_depth: int | None = Field(None, ge=0)
    drafter: str | None = None
    learn: bool | None = None  # whether a server that learns a drafter may capture this request
    detail: bool | None = None  # whether each choice lists its steps, and which tokens were drafts


class GenerationBody(RequestBody):
    """These models check types. `SamplingParams` checks the ranges of the sampling fields."""

    stream: bool | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    bad_words: FailFastList[str] | None = None
    allowed_token_ids: FailFastList[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    speculation: SpeculationOptions | None = None
    cache_salt: str | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    deadline_ms: int | None = Field(None, ge=1, lt=2**31)

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, unset_values in _UNSET_VALUES.items():
            if values.get(name) in unset_values:
                del values[name]
        for name in ("stop", "stop_sequences", "bad_words"):
            if isinstance(values.get(name), list):
                values[name] = [text for text in values[name] if text not in ("", None)]
        pairs = values.get("logit_bias")
        if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            values["logit_bias"] = {str(token): -100 if bias is False else bias for token, bias in pairs}  # llama.cpp's
        return super().translate(values)

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        """Takes every other sampling parameter from the field of the same name. None means the default."""
        logit_bias = {}
        for key, bias in (self.logit_bias or {}).items():
            if not (key.isascii() and key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS):
                raise RequestError("logit_bias", "its keys must be token ids")
            logit_bias[int(key)] = bias
        declared = type(self).model_fields
        values = {each.name: getattr(self, each.name) for each in fields(SamplingParams) if each.name in declared}
        values.update(overrides, logit_bias=logit_bias)
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})

    def generation_request(self, id_prefix: str, **own_fields: Any) -> GenerationRequest:
        """Completes a request, of which the wire format supplies the input, the sampling and whatever else it has."""
        speculation = self.speculation or SpeculationOptions.model_construct()
        return GenerationRequest(
            id=id_prefix + secrets.token_hex(KEY_DIGITS // 2),
            unset_sampling=tuple(name for name in MODEL_DEFAULTED if getattr(self, name) is None),
            max_depth=speculation.max_depth,
            drafter=speculation.drafter,
            learn=speculation.learn,
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
            deadline_seconds=self.deadline_ms / 1000 if self.deadline_ms else None,
            **own_fields,
        )
