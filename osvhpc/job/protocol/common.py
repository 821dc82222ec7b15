"""Messages that several dialogues use."""

from __future__ import annotations

from osvhpc.net.messages import Message


class Proceed(Message):
    """Orders the dialogue's next step."""


class Done(Message):
    """Reports that a step is complete."""
