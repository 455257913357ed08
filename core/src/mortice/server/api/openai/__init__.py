"""OpenAI's dialect, with what vLLM and SGLang add to it."""

from mortice.server.api.openai import chat, completions, models, responses, tokens
from mortice.server.api.routing import Dialect

dialect = Dialect(
    routes=[
        route for module in (chat, completions, responses, models, tokens) for route in module.dialect.routes
    ]
)
