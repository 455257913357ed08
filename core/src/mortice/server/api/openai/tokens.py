"""`/tokenize` and `/detokenize`, in vLLM's form."""

from typing import ClassVar

from pydantic import StrictInt

from mortice.errors import RequestError
from mortice.server.api.bodies import Body, Items
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.openai.chat import Conversation
from mortice.server.api.routing import Dialect

dialect = Dialect()


class Tokenize(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizePrompt(Tokenize):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Tokenize, Conversation):
    NO_EFFECT: ClassVar[Json] = {"add_special_tokens": False}


class Detokenize(Body):
    model: str | None = None
    tokens: Items[StrictInt]


def _tokens(call: Call, body: Tokenize, ids: list[int]) -> Json:
    names = [*map(call.frontend.tokenizer.backend.id_to_token, ids)] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": call.frontend.context, "tokens": ids, "token_strs": names}


@dialect.route("POST", "/tokenize")
async def tokenize(call: Call, body: TokenizePrompt) -> Json:
    call.check_model(body.model)
    tokenizer, limit = call.frontend.tokenizer, call.most_counted
    return await call.work(
        lambda: _tokens(call, body, tokenizer.encode(body.prompt, limit, body.add_special_tokens))
    )


@dialect.route("POST", "/tokenize")
async def tokenize_chat(call: Call, body: TokenizeChat) -> Json:
    call.check_model(body.model)
    ids = await call.chat_tokens(body.plain_messages, body.options())
    return await call.work(lambda: _tokens(call, body, ids))


@dialect.route("POST", "/detokenize")
async def detokenize(call: Call, body: Detokenize) -> Json:
    call.check_model(body.model)
    if len(body.tokens) > call.most_counted:
        raise RequestError(f"tokens may hold {call.most_counted} ids.", "tokens")
    tokenizer, admission = call.frontend.tokenizer, call.frontend.admission
    return {"prompt": await call.work(lambda: tokenizer.decode(admission.token_ids(body.tokens, "tokens")))}
