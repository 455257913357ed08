"""The OpenAI dialect."""

from mortice.server.openai.routes import router

__all__ = ["router"]
