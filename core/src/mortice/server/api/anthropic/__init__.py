"""Anthropic's dialect."""

from mortice.server.api.anthropic.routes import dialect

__all__ = ["dialect"]
