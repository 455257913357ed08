"""What every chat dialect shares: messages and tools on the way in, reasoning and calls on the way out."""

from mortice.server.chat.grammar import reply_grammar
from mortice.server.chat.options import MAX_TOOLS, ChatOptions, Tool
from mortice.server.chat.prompt import chat_prompt
from mortice.server.chat.reply import Block, Delta, Reply
from mortice.server.chat.syntax import PLAIN, Syntax

__all__ = [
    "MAX_TOOLS",
    "PLAIN",
    "Block",
    "ChatOptions",
    "Delta",
    "Reply",
    "Syntax",
    "Tool",
    "chat_prompt",
    "reply_grammar",
]
